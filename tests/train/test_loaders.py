"""Loaders and streams that are resumed, inside an epoch or at its end."""

import contextlib
import itertools
import random

import numpy as np
import optax
import pytest

import lampjax as lj
from lampjax.callbacks import Every
from tests.train.problems import fit, one_weight

#: The loss of a step is its row.
TRAINER = lj.Trainer(lambda p, x: (p["w"] - p["w"].detached() + x).mean(), optax.sgd(1.0))


def rows(order):
    return ((np.float32([i]),) for i in order)


class Told:
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return rows(np.random.default_rng(self.epoch).permutation(8))


class WithSampler:
    def __init__(self):
        self.sampler = Told()

    def __iter__(self):
        return iter(self.sampler)


class Seeded:
    """Each epoch's order follows from the one before, and it cannot say where it stands."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)

    def __iter__(self):
        return rows(self.rng.permutation(8))


class Stateful(Seeded):
    def state_dict(self):
        return self.rng.bit_generator.state

    def load_state_dict(self, state):
        self.rng.bit_generator.state = state


def data_loader(**options):
    torch = pytest.importorskip("torch")
    data = torch.utils.data.TensorDataset(torch.arange(8.0))
    return torch.utils.data.DataLoader(data, shuffle=True, **options)


def with_generator():
    return data_loader(generator=pytest.importorskip("torch").Generator().manual_seed(0))


def with_global_seed():
    pytest.importorskip("torch").manual_seed(0)
    return data_loader()


def seen(loader, folder=None, fails_at=None, **options):
    def fail(state, _):
        if state.step == fails_at:
            raise KeyboardInterrupt

    options = {"checkpoint": folder, "callbacks": [Every(1, fail)]} | (options or {"epochs": 4})
    return fit(TRAINER, one_weight(TRAINER), loader, **options)[1].steps["loss"].tolist()


def interrupted(loader, folder, step, **options):
    with pytest.raises(KeyboardInterrupt) as caught:
        seen(loader, folder, step, **options)
    return caught.value.history.steps["loss"].tolist()


@pytest.mark.parametrize("loader", [Told, WithSampler])
def test_set_epoch_is_called(loader):
    assert seen(loader()) == [i for n in range(4) for i in np.random.default_rng(n).permutation(8)]


@pytest.mark.parametrize("loader", [Told, WithSampler, Stateful, with_generator, with_global_seed])
def test_a_loader_that_can_be_told_its_place_resumes_exactly(loader, tmp_path):
    for step in (3, 16, 21):
        interrupted(loader(), tmp_path, step)
    assert seen(loader(), tmp_path) == seen(loader())


@pytest.mark.parametrize("step", [3, 11])
def test_so_does_one_that_gives_the_same_when_it_is_read_forward(step, tmp_path):
    interrupted(Seeded(), tmp_path, step)
    assert seen(Seeded(), tmp_path) == seen(Seeded())


@pytest.mark.parametrize(
    ("loader", "step"),
    [(Seeded, 19), (lambda: Seeded(None), 5), (lambda: Seeded(None), 13)],
)
def test_any_other_starts_the_epoch_afresh_and_says_so(loader, step, tmp_path):
    before = interrupted(loader(), tmp_path, step)
    with pytest.warns(UserWarning, match=f"from step {step} and that epoch starts afresh"):
        after = seen(loader(), tmp_path)
    assert after[:step] == before
    assert np.sort(np.reshape(after[step:], (4 - step // 8, 8))).tolist() == [[*range(8)]] * (
        4 - step // 8
    )


def test_at_the_end_of_an_epoch_only_a_loader_with_hidden_state_warns(tmp_path):
    for i, loader in enumerate((Told, Stateful, with_generator, with_global_seed)):
        seen(loader(), tmp_path / str(i), epochs=2)
        assert seen(loader(), tmp_path / str(i)) == seen(loader())
    seen(Seeded(), tmp_path / "hidden", epochs=2)
    with pytest.warns(UserWarning, match="from step 16 and that epoch starts afresh"):
        assert len(seen(Seeded(), tmp_path / "hidden")) == 32


class Augmented:
    """A data set that adds noise from one of the global generators."""

    def __init__(self, noise):
        self.noise = noise

    def __len__(self):
        return 8

    def __getitem__(self, i):
        return (np.float32(i + float(self.noise())),)


def augmented(source, **options):
    """As a new process would make it, with the same seeds."""
    torch = pytest.importorskip("torch")
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    noise = {"torch": lambda: torch.rand(()), "numpy": np.random.rand, "random": random.random}
    return torch.utils.data.DataLoader(Augmented(noise[source]), shuffle=True, **options)


@pytest.mark.parametrize(
    ("source", "more"),
    [("torch", {}), ("torch", {"validate_every": 3}), ("numpy", {}), ("random", {})],
)
def test_a_loader_that_draws_from_global_generators_resumes_exactly(source, more, tmp_path):
    def options():
        def draw(*_):
            return {"draw": np.random.rand() + random.random()}

        return {"epochs": 4, "validation": augmented(source), "on_epoch": draw} | more

    expected = seen(augmented(source), **options())
    for step in (1, 6, 8, 19, 24):
        interrupted(augmented(source), tmp_path, step, **options())
    assert seen(augmented(source), tmp_path, **options()) == expected
    assert len(set(expected)) == 32


def test_ctrl_c_during_validation_changes_no_later_shuffle(tmp_path):
    def validation(fails):
        passes = itertools.count()

        class HeldOut:
            def __iter__(self):
                yield from itertools.islice(data_loader(), 2)
                if next(passes) == fails:
                    raise KeyboardInterrupt

        return {"epochs": 4, "validation": HeldOut()}

    interrupted(with_global_seed(), tmp_path, None, **validation(2))
    assert seen(with_global_seed(), tmp_path, **validation(None)) == seen(
        with_global_seed(), **validation(None)
    )


@pytest.mark.filterwarnings("ignore:.*(os.fork|multi-threaded|worker processes)")
@pytest.mark.parametrize("step", [8, 11])
def test_workers_resume_exactly_unless_they_persist(step, tmp_path):
    def loader(persists):
        return augmented("torch", num_workers=1, persistent_workers=persists)

    interrupted(loader(False), tmp_path / "a", step, epochs=2)
    assert seen(loader(False), tmp_path / "a", epochs=2) == seen(loader(False), epochs=2)
    interrupted(loader(True), tmp_path / "b", step, epochs=2)
    with pytest.warns(UserWarning, match="persistent_workers=False"):
        seen(loader(True), tmp_path / "b", epochs=2)


class Stream:
    """It counts up for ever, and knows where it stands."""

    def __init__(self, scale=1, noise=lambda: 0, length=None):
        self.next, self.reads, self.scale, self.noise, self.length = 0, 0, scale, noise, length

    def read(self):
        self.next, self.reads = self.next + 1, self.reads + 1
        return (np.float32([self.scale * self.next + self.noise()]),)

    def __iter__(self):
        return iter(self.read, None)

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class OneShotStream(Stream):
    __next__ = Stream.read

    def __iter__(self):
        return self


def stream_losses(stream, folder, steps, fails_at=None):
    def fail(*_):
        raise KeyboardInterrupt

    options = {"checkpoint": folder, "callbacks": [Every(fails_at, fail)] if fails_at else []}
    return fit(TRAINER, one_weight(TRAINER), stream, steps=steps, **options)[1].steps["loss"]


@pytest.mark.parametrize("kind", [Stream, OneShotStream])
@pytest.mark.parametrize("fails_at", [3000, None])
def test_a_stream_with_a_state_dict_is_not_read_again(kind, fails_at, tmp_path):
    with pytest.raises(KeyboardInterrupt) if fails_at else contextlib.nullcontext():
        stream_losses(kind(), tmp_path, 9000 if fails_at else 3000, fails_at)
    with pytest.raises(ValueError, match="another run: its batches held other data"):
        stream_losses(kind(scale=2), tmp_path, 3010)
    assert stream_losses(stream := kind(), tmp_path, 3010).tolist() == [*range(1, 3011)]
    assert stream.reads < 300


def test_a_state_dict_that_lags_by_a_batch_still_resumes_exactly(tmp_path):
    class Lagging(Stream):
        def __iter__(self):
            while True:
                yield (np.float32([self.next]),)
                self.next += 1

    stream_losses(Lagging(), tmp_path, 50)
    assert stream_losses(Lagging(), tmp_path, 60).tolist() == [*range(60)]


def test_a_stream_with_noise_outside_its_state_dict_keeps_its_place_and_says_so(tmp_path):
    noise = np.random.default_rng(0).random
    stream_losses(Stream(noise=noise), tmp_path, 50)
    with pytest.warns(UserWarning, match="goes on from its state_dict"):
        losses = stream_losses(Stream(noise=noise), tmp_path, 60)
    assert losses.astype(int).tolist() == [*range(1, 61)]


class Restarting(Stream):
    """As Hugging Face's and torchdata's do, it starts afresh unless a state was just loaded."""

    start = 0

    def __iter__(self):
        self.next, self.start = self.start, 0
        while self.next < (self.length or np.inf):
            yield self.read()

    def load_state_dict(self, state):
        self.start = state["next"]


@pytest.mark.parametrize("steps", [8, 9, 13])
def test_a_state_dict_from_the_end_of_an_epoch_does_not_empty_the_next(steps, tmp_path):
    seen(Restarting(length=8), tmp_path, **({"epochs": 1} if steps == 8 else {"steps": steps}))
    assert seen(Restarting(length=8), tmp_path) == [*range(1, 9)] * 4


def calls_of(steps, stream, folder=None, state=None):
    state, losses = state or one_weight(TRAINER), []
    for count in steps:
        state, history = fit(TRAINER, state, stream, steps=count, checkpoint=folder)
        losses += history.steps["loss"].tolist()
    return losses


@pytest.mark.parametrize("kind", [Stream, OneShotStream, Restarting, lambda: iter(Stream())])
def test_a_further_call_reads_on_from_where_the_last_one_ended(kind, tmp_path):
    assert calls_of([1, 2, 5, 5], kind()) == [*range(1, 14)]
    for steps in ([5], [5, 3], [5, 6]):
        assert calls_of(steps, kind(), tmp_path) == [*range(1, sum(steps) + 1)]


def test_so_does_one_on_a_stream_with_noise_or_with_a_buffer_outside_its_state_dict():
    class Buffered(Restarting):
        def __iter__(self):
            batches = super().__iter__()
            while True:
                yield from reversed([*itertools.islice(batches, 4)])

    noisy = Stream(noise=np.random.default_rng(0).random)
    assert [*map(int, calls_of([5, 5], noisy))] == [*range(1, 11)]
    assert calls_of([6, 6], Buffered()) == calls_of([12], Buffered())


@pytest.mark.parametrize("loader", [with_global_seed, with_generator, Stateful])
def test_two_calls_on_a_shuffled_loader_equal_one(loader):
    assert calls_of([3, 7, 4], loader()) == calls_of([14], loader())


@pytest.mark.parametrize("kind", [Stream, OneShotStream, Restarting])
def test_a_restored_state_brings_a_new_stream_to_its_place(kind, tmp_path):
    calls_of([3000], kind(), tmp_path)
    state = TRAINER.restore(tmp_path, like=one_weight(TRAINER))
    assert calls_of([2], stream := kind(), state=state) == [3001, 3002]
    assert stream.reads < 300
    assert calls_of([2], OneShotStream(scale=2), state=state) == [2, 4]
