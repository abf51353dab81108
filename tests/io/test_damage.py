import io
import json
import pickle

import numpy as np
import pytest

import lampjax as lj


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "good"
    lj.io.save(path, lj.Registry({"a": [[1.0, 2.0]], "b": [3, 4], "c": 5.0}).freeze("c"))
    return path.read_bytes()


@pytest.fixture
def refused(tmp_path):
    def check(data, reason=""):
        (tmp_path / "bad").write_bytes(data)
        with pytest.raises(ValueError, match=f"bad .*({reason})"):
            lj.io.load(tmp_path / "bad")

    return check


def with_header(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def test_a_change_to_any_byte_is_refused(saved, refused):
    rng = np.random.default_rng(0)
    for i, byte in enumerate(saved):
        for new in {byte ^ 1, byte ^ rng.integers(1, 256), ord("\n")} - {byte}:
            refused(saved[:i] + bytes([new]) + saved[i + 1 :], "damaged|newer")


def test_any_truncation_or_addition_is_refused(saved, refused):
    for length in range(len(saved)):
        refused(saved[:length], "damaged.*(truncated|empty)")
    refused(saved + b"\0", "damaged")


def test_random_runs_of_damage_are_refused(saved, refused):
    rng = np.random.default_rng(1)
    for _ in range(300):
        at, removed, added = rng.integers(len(saved)), rng.integers(4, 60), rng.integers(60)
        refused(saved[:at] + rng.bytes(added) + saved[at + removed :], "damaged")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"I32"', b'"F32"'),
        (b'"shape":[1,2]', b'"shape":[2,1]'),
        (b'"a":{', b'"z":{'),
        (b":true}", b":null}"),
        (b"lampjax.sha256", b"something.else"),
        (b"lampjax.version", b"something.other"),
    ],
)
def test_a_valid_but_altered_header_is_refused(saved, refused, old, new):
    assert old in saved
    refused(saved.replace(old, new), "damaged.*checksum")


def test_a_newer_version_is_named(saved, refused):
    refused(saved.replace(b'version":"1"', b'version":"2"'), "version 2.*Upgrade")


def test_a_header_that_claims_more_than_the_file_holds(refused):
    refused((2**62).to_bytes(8, "little") + b'{"w":{}}', f"claims {2**62} bytes")
    for shape, end in ([2**40], 2**42), ([2**40], 4), ([2**62, 2**62], 4), ([-1], 4):
        tensor = {"dtype": "F32", "shape": shape, "data_offsets": [0, end]}
        refused(with_header({"w": tensor}, bytes(4)), "damaged")
    empty = {"dtype": "F32", "shape": [0, 2**63], "data_offsets": [0, 0]}
    refused(with_header({"w": empty}), "damaged")


def test_other_formats_are_named(refused):
    refused(pickle.dumps({"w": [1.0] * 9}), "pickle")
    for write, name in (np.savez, "zip archive"), (np.save, ".npy"):
        write(file := io.BytesIO(), np.ones(3))
        refused(file.getvalue(), name)
    refused(b"version https://git-lfs.github.com/spec/v1\n", "Git LFS")
    refused(np.ones(9).tobytes(), "not a safetensors file")
