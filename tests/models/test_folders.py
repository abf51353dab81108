"""A saved folder as a whole: interrupted and repeated saves, damage, edits and stored samples."""

import contextlib
import itertools
import json
import os
import shutil
import threading

import jax
import pytest
from safetensors.numpy import load_file, save_file

import lampjax as lj
from lampjax.io import container
from tests.models.cases import DATA
from tests.nn.values import KEY, random_params

#: Folders that releases wrote. They stay as they are.
SAMPLES = DATA / "saved"


def load(name):
    return lj.models.load(DATA / name)


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


def save(folder, saved, shard_bytes=10**9):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lampjax.models.hub.saving.SHARD_BYTES", shard_bytes)
        lj.models.save(folder, *saved)


@pytest.fixture(scope="module")
def llama():
    return load("cases/llama-generate")


@pytest.fixture(scope="module")
def other_llama(llama):
    return llama[0], random_params(llama[0])


@pytest.fixture(scope="module")
def embedder():
    return load("embedders/dense")


@pytest.fixture(scope="module")
def features():
    return load("cases/bert-features")


@pytest.fixture(scope="module")
def adapters(llama):
    """Two that differ in their weights and in their configs, but not in their shapes."""
    keys = {2: KEY, 8: jax.random.key(1)}
    return [lj.models.add_adapter(*llama, key=k, rank=2, alpha=a) for a, k in keys.items()]


@contextlib.contextmanager
def before_each_change(action):
    """Calls `action` before every rename or deletion, other than those of `action` itself."""
    busy = threading.Lock()

    def hooked(function):
        def call(*args, **options):
            if not busy.locked():
                with busy:
                    action()
            return function(*args, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, hooked(getattr(os, name)))
        yield


def after_kills(folder, write):
    """Copies of the folder, as a kill before each of the renames and deletions would leave it."""
    copies = []

    def copy():
        copies.append(shutil.copytree(folder, folder.with_name(f"{folder.name}-{len(copies)}")))

    with before_each_change(copy):
        write()
    return copies


def visible_files(folder):
    names = (name for name in names_in(folder) if not name.startswith("."))
    return {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}


@pytest.mark.parametrize(
    "old, old_bytes, new, new_bytes",
    [
        ("llama", 3000, "other_llama", 3000),
        ("llama", 10**9, "other_llama", 3000),
        ("llama", 3000, "features", 10**9),
        ("embedder", 10**9, "features", 10**9),
    ],
)
def test_a_kill_leaves_one_whole_model(old, old_bytes, new, new_bytes, request, tmp_path):
    old, new = map(request.getfixturevalue, (old, new))
    save(folder := tmp_path / "model", old, old_bytes)
    before = visible_files(folder)
    killed = after_kills(folder, lambda: save(folder, new, new_bytes))
    outcomes = [[old, new].index(lj.models.load(x)) for x in killed]
    assert outcomes == sorted(outcomes) and {*outcomes} == {0, 1}
    for copy in killed:  # Other libraries see no mixture, since they need the config.
        seen = visible_files(copy)
        assert "config.json" not in seen or seen in (before, visible_files(folder))


def test_with_one_file_to_replace_the_config_is_always_there(llama, other_llama, tmp_path):
    save(folder := tmp_path / "model", llama)
    killed = after_kills(folder, lambda: save(folder, other_llama))
    assert all((copy / "config.json").exists() for copy in killed)
    assert lj.models.load(folder) == other_llama


def test_a_kill_leaves_one_whole_adapter(llama, adapters, tmp_path):
    lj.models.save_adapter(folder := tmp_path / "adapter", *adapters[0])
    killed = after_kills(folder, lambda: lj.models.save_adapter(folder, *adapters[1]))
    assert {adapters.index(lj.models.load_adapter(x, *llama)) for x in killed} == {0, 1}


def test_saves_after_a_kill(llama, features, embedder, tmp_path):
    save(folder := tmp_path / "model", llama, 3000)
    killed = after_kills(folder, lambda: save(folder, embedder))
    first, *_, last = (x for x in killed if not (x / "config.json").exists())
    for twice in after_kills(first, lambda: save(first, features))[::3]:
        assert lj.models.load(twice) in (embedder, features)
    assert names_in(first) == {"config.json", "model.safetensors"}
    # What another library saves there afterwards is newer than the unfinished save.
    shutil.copytree(DATA / "cases" / "llama-generate", last, dirs_exist_ok=True)
    assert lj.models.load(last) == llama


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_an_error_leaves_the_files_of_one_save_and_no_other(error, llama, features, tmp_path):
    save(tmp_path / "new", features)
    save(old := tmp_path / "old", llama)
    for n in itertools.count():
        folder, calls = shutil.copytree(old, tmp_path / str(n)), itertools.count()

        def fail(calls=calls, n=n):
            if next(calls) == n:
                raise error

        with contextlib.suppress(type(error)), before_each_change(fail):
            save(folder, features)
            break
        whole = old if lj.models.load(folder) == llama else tmp_path / "new"
        assert lj.models.load(folder) == lj.models.load(whole)
        assert names_in(folder) == names_in(whole)
    assert n > 5


def test_a_full_disk_leaves_the_earlier_save(llama, embedder, tmp_path, monkeypatch):
    save(tmp_path, llama)
    before = names_in(tmp_path), visible_files(tmp_path)

    def full(*args):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("safetensors.numpy.save_file", full)
    with pytest.raises(OSError, match="No space"):
        save(tmp_path, embedder)
    assert (names_in(tmp_path), visible_files(tmp_path)) == before


def test_a_load_during_a_save_gives_one_model(llama, other_llama, tmp_path, monkeypatch):
    save(tmp_path, llama, 3000)
    read, calls = container.read, itertools.count()

    def save_between_shards(path):
        if next(calls) == 1:
            save(tmp_path, other_llama, 3000)
        return read(path)

    monkeypatch.setattr(container, "read", save_between_shards)
    assert lj.models.load(tmp_path) == other_llama


def test_two_saves_at_once_take_turns(llama, embedder, tmp_path):
    threads = [
        threading.Thread(target=lj.models.save, args=(tmp_path, *x)) for x in (llama, embedder) * 2
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert lj.models.load(tmp_path) in (llama, embedder)


@pytest.mark.parametrize(
    "earlier",
    [
        *(f"saved/{x}/{y}" for x in ("unversioned", "version1") for y in ("embedder", "model")),
        "embedders/dense",
    ],
)
def test_a_save_removes_the_earlier_model_and_keeps_other_files(earlier, features, tmp_path):
    folder = shutil.copytree(
        DATA / earlier, tmp_path / "model", ignore=shutil.ignore_patterns("expected.*")
    )
    users = {"tokenizer.json", "model-notes.safetensors", "2_Dense/notes.txt"}
    if "embedder" in earlier:
        users.add("generation_config.json")
    (folder / "2_Dense").mkdir(exist_ok=True)
    for name in users:
        (folder / name).write_text("{}")
    save(folder, features)
    assert lj.models.load(folder) == features
    assert names_in(folder) == {"config.json", "model.safetensors", "2_Dense", *users}


def test_a_save_keeps_permissions_and_leaves_a_links_target_alone(llama, features, tmp_path):
    save(first := tmp_path / "first", llama)
    second = shutil.copytree(first, tmp_path / "second", copy_function=os.symlink)
    (first / "config.json").chmod(0o600)
    save(second, features)
    assert (lj.models.load(first), lj.models.load(second)) == (llama, features)
    assert (second / "config.json").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("version", ["unversioned", "version1"])
def test_stored_folders_load(version, llama, embedder):
    assert lj.models.load(SAMPLES / version / "model") == llama
    assert lj.models.load(SAMPLES / version / "embedder") == embedder
    tuned = lj.models.load_adapter(DATA / "adapters" / "llama-generate", *llama)
    assert lj.models.load_adapter(SAMPLES / version / "adapter", *llama) == tuned


@contextlib.contextmanager
def flipped(path, bit):
    data = bytearray(whole := path.read_bytes())
    data[bit // 8] ^= 1 << bit % 8
    path.write_bytes(data)
    yield
    path.write_bytes(whole)


@pytest.mark.parametrize("kind", ["model", "embedder", "adapter"])
def test_one_changed_bit_in_any_file_is_refused(kind, llama, tmp_path):
    folder = shutil.copytree(SAMPLES / "version1" / kind, tmp_path / kind)
    read, base = (lj.models.load_adapter, llama) if kind == "adapter" else (lj.models.load, ())
    for path in filter(os.path.isfile, folder.rglob("*")):
        bits = 8 * path.stat().st_size
        for bit in (*range(0, bits, bits // 7 | 1), bits - 1):
            with flipped(path, bit), pytest.raises(ValueError, match="damaged|not valid JSON"):
                read(folder, *base)


def test_io_load_opens_the_weights_and_checks_them(tmp_path):
    path = shutil.copy(SAMPLES / "version1/embedder/3_Dense/model.safetensors", tmp_path / "dense")
    assert lj.io.load(path) == lj.Registry(load_file(path))
    for byte in range(path.stat().st_size):
        with flipped(path, 8 * byte + byte % 8), pytest.raises(ValueError):
            lj.io.load(path)


def test_shards_of_two_saves_are_refused(llama, other_llama, tmp_path):
    save(tmp_path / "a", llama, 3000)
    save(tmp_path / "b", other_llama, 3000)
    shutil.copy(min((tmp_path / "a").glob("model-*")), tmp_path / "b")
    with pytest.raises(ValueError, match="not of the same save"):
        lj.models.load(tmp_path / "b")


def test_edits_are_not_damage(llama, tmp_path):
    folder = shutil.copytree(SAMPLES / "version1" / "model", tmp_path / "model")
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token_id": [4, 5]}, indent=2))
    assert lj.models.load(folder)[0].rules.stop_ids == (4, 5)
    # An edit of one bit cannot be told from damage, and the error says how to keep it.
    path = folder / "config.json"
    path.write_text(path.read_text().replace('_dropout": 0.0', '_dropout": 0.1'))
    with pytest.raises(ValueError, match="one bit in line.*add an empty line"):
        lj.models.load(folder)
    path.write_text(path.read_text() + "\n")
    weights = folder / "model.safetensors"
    save_file({name: 2 * x for name, x in load_file(weights).items()}, weights)
    assert lj.models.load(folder)[1] == llama[1].set({k: 2 * x for k, x in llama[1].items()})


def test_transformers_opens_a_folder_and_may_rewrite_it(llama, tmp_path):
    transformers = pytest.importorskip("transformers")
    save(tmp_path, llama, 3000)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    theirs.model.norm.weight.data.fill_(7)
    theirs.save_pretrained(tmp_path)
    assert lj.models.load(tmp_path)[1] == llama[1].set({"norm.weight": [7.0] * 8})
