import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import lampjax as lj
from lampjax.data import Batches, Buckets


@pytest.mark.parametrize(
    ("rows", "drop_last", "sizes"),
    [
        (10, False, [4, 4, 2]),
        (9, False, [4, 5]),
        (9, True, [4, 4]),
        (1, False, [1]),
        (4, False, [4]),
    ],
)
def test_batch_sizes(rows, drop_last, sizes):
    batches = Batches(np.arange(rows), size=4, drop_last=drop_last)
    assert [len(x) for (x,) in batches] == sizes
    assert len(batches) == len(sizes)


def test_a_shuffle_keeps_pairs_and_depends_on_seed_and_epoch():
    def order(seed, epoch):
        batches = Batches((np.arange(20), -np.arange(20)), size=6, shuffle=True, seed=seed)
        x, y = map(np.concatenate, zip(*batches.epoch(epoch), strict=True))
        assert sorted(x) == list(range(20)) and (x == -y).all()
        return tuple(x)

    assert order(0, 1) == order(0, 1)
    assert len({order(0, 0), order(0, 1), order(1, 0)}) == 3


def test_every_kind_of_array_is_taken(tmp_path):
    np.arange(3.0).tofile(tmp_path / "x")
    frame = pd.DataFrame({"a": [0.0, 1.0, 2.0], "b": [True, False, True]}, index=[7, 5, 6])
    fields = (
        np.memmap(tmp_path / "x", np.float64, "r"),
        jnp.arange(3.0),
        lj.Variable([0.0, 1.0, 2.0]),
        frame["a"],
        [0.0, 1.0, 2.0],
    )
    ((*columns, table, named),) = Batches((*fields, frame, {"a": np.arange(3)}), size=3)
    assert [(x.tolist(), x.dtype) for x in columns] == [([0, 1, 2], np.float32)] * 5
    assert (table.tolist(), named["a"].dtype) == ([[0, 1], [1, 0], [2, 1]], np.int32)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Batches((np.ones(100), np.ones(99)), size=8), "100, 99"),
        (lambda: Batches(np.ones((0, 2)), size=8), "no examples"),
        (lambda: Batches(np.ones(3), size=0), "size must be at least 1"),
        (lambda: Batches(np.ones(3), size=4, drop_last=True), "leaves no batch"),
        (lambda: Batches(np.array([0, 2**32 + 1]), size=1), "does not fit"),
        (lambda: Batches(pd.Series([1.7e9, 1.7e9 + 1]), size=1), "float32"),
        (lambda: Batches(pd.Series(["a"]), size=1), "expected numbers"),
        (lambda: Batches((pd.Series([1, 2]), pd.Series([1, 2])[::-1]), size=1), "different orders"),
        (lambda: Buckets(([[1]], [[1]]), size=1, pad=(0,)), "one pad value for each"),
        (lambda: Buckets(([[1]], [[1], [2]]), size=1, pad=(0, 0)), "1, 2"),
        (lambda: Batches(([[1], [1, 2]],), size=1), "field 0: the rows differ in length.*Buckets"),
        (lambda: Buckets(([np.ones(2, np.uint8)],), size=1, pad=(-100,)), "-100 does not fit"),
    ],
)
def test_bad_data_is_refused(make, words):
    with pytest.raises((ValueError, TypeError), match=words):
        make()


LENGTHS = {
    "uniform": lambda rng: rng.integers(1, 501, 2003),
    "log-uniform": lambda rng: np.exp(rng.uniform(0, np.log(500), 2003)).astype(int),
    "mostly short": lambda rng: np.append(rng.geometric(0.1, 2000), [300, 400, 500]),
    "one of each": lambda rng: np.arange(1, 501),
}


@pytest.mark.parametrize("kind", LENGTHS)
def test_buckets_have_few_shapes_little_padding_and_each_example_once(kind):
    lengths = LENGTHS[kind](np.random.default_rng(0))
    words = [np.full(n, i + 1) for i, n in enumerate(lengths)]
    numbers = list(range(len(words)))
    buckets = Buckets((words, numbers), size=32, pad=(0, None), shuffle=True)
    epochs = [list(buckets.epoch(epoch)) for epoch in (0, 1)]
    assert len({x.shape for epoch in epochs for x, _, _ in epoch}) <= 11
    for epoch in epochs:
        assert len(epoch) == len(buckets)
        assert sorted(np.concatenate([ids for _, ids, _ in epoch])) == numbers
        assert lengths.sum() > 0.75 * sum(x.size for x, _, _ in epoch)
        for x, ids, sizes in epoch:
            np.testing.assert_array_equal(sizes, lengths[ids])
            real = np.arange(x.shape[1]) < sizes[:, None]
            np.testing.assert_array_equal(x, np.where(real, ids[:, None] + 1, 0))
    groups = [{frozenset(ids) for _, ids, _ in epoch} for epoch in epochs]
    assert groups[0] != groups[1]


@pytest.mark.parametrize("related", [True, False])
def test_buckets_pad_each_text_of_a_pair_to_a_width_of_its_own(related):
    rng = np.random.default_rng(0)
    first = rng.integers(0, 200, 1003)
    lengths = np.c_[first, first // 4 * related + rng.integers(1, 20, 1003)]
    sources, targets = ([np.full(n, i + 1) for i, n in enumerate(each)] for each in lengths.T)
    buckets = Buckets((sources, range(1003), targets), size=16, pad=(0, None, -100), shuffle=True)
    epochs = [list(buckets.epoch(epoch)) for epoch in (0, 1)]
    assert len({(x.shape, y.shape) for epoch in epochs for x, _, y, _ in epoch}) <= 11
    for epoch in epochs:
        assert sorted(np.concatenate([ids for _, ids, _, _ in epoch])) == [*range(1003)]
        assert lengths.sum() > 0.7 * sum(x.size + y.size for x, _, y, _ in epoch)
        for x, ids, y, sizes in epoch:
            np.testing.assert_array_equal(sizes, lengths[ids])
            for text, size, pad in zip((x, y), sizes.T, (0, -100), strict=True):
                real = np.arange(text.shape[1]) < size[:, None]
                assert real.sum() == size.sum()
                np.testing.assert_array_equal(text, np.where(real, ids[:, None] + 1, pad))


class Dataset:
    """Behaves as a Hugging Face Dataset does, which rounds float64 unless given a dtype."""

    def __init__(self, table, kind=None, columns=None, dtype=np.float32):
        self.table, self.dtype = table, dtype
        self.format = {"type": kind, "columns": columns or [*table], "output_all_columns": False}

    def with_format(self, kind, columns=None, **options):
        return Dataset(self.table, kind, columns, **options)

    def __len__(self):
        return 3

    def __getitem__(self, rows):
        return {n: np.array(self.table[n], self.dtype)[rows] for n in self.format["columns"]}


def test_a_hugging_face_dataset_is_the_dict_of_its_columns():
    table = {"x": [[0.5, 1], [2, 3], [4, 5]], "y": [2, 0, 1], "time": [1.7e9 + 1] * 3}
    ((batch,),) = Batches(Dataset(table, columns=["x", "y"]), size=3)
    assert {name: x.tolist() for name, x in batch.items()} == {"x": table["x"], "y": table["y"]}
    assert (batch["x"].dtype, batch["y"].dtype) == (np.float32, np.int32)
    with pytest.raises(ValueError, match=r"\['time'\]: the float64 value"):
        Batches(Dataset(table), size=3)
    with pytest.raises(TypeError, match=r"dataset\.map"):
        Batches(Dataset(table, "custom"), size=3)


def test_buckets_take_empty_sequences_and_feature_rows():
    ((ids, frames, lengths),) = Buckets(
        ([[], [3, 4]], [np.ones((0, 5)), np.ones((2, 5))]), size=2, pad=(0, 0.0)
    )
    assert (ids.tolist(), ids.dtype) == ([[0, 0], [3, 4]], np.int32)
    assert (frames.shape, lengths.tolist()) == ((2, 2, 5), [0, 2])
