"""A loader that shuffles, resumed inside an epoch."""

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


def seen(loader, folder=None, fails_at=None):
    def fail(state, _):
        if state.step == fails_at:
            raise KeyboardInterrupt

    options = {"epochs": 4, "checkpoint": folder, "callbacks": [Every(1, fail)]}
    return fit(TRAINER, one_weight(TRAINER), loader, **options)[1].steps["loss"].tolist()


def interrupted(loader, folder, step):
    with pytest.raises(KeyboardInterrupt) as caught:
        seen(loader, folder, step)
    return caught.value.history.steps["loss"].tolist()


@pytest.mark.parametrize("loader", [Told, WithSampler])
def test_set_epoch_is_called(loader):
    assert seen(loader()) == [i for n in range(4) for i in np.random.default_rng(n).permutation(8)]


@pytest.mark.parametrize("loader", [Told, WithSampler, Stateful, with_generator])
def test_a_loader_that_can_be_told_its_place_resumes_exactly(loader, tmp_path):
    for step in (3, 16, 21):
        interrupted(loader(), tmp_path, step)
    assert seen(loader(), tmp_path) == seen(loader())


@pytest.mark.parametrize("loader", [Seeded, with_global_seed])
@pytest.mark.parametrize("step", [3, 11])
def test_so_does_one_that_gives_the_same_when_it_is_read_forward(loader, step, tmp_path):
    interrupted(loader(), tmp_path, step)
    assert seen(loader(), tmp_path) == seen(loader())


@pytest.mark.parametrize(
    ("loader", "step"),
    [(Seeded, 19), (with_global_seed, 19), (lambda: Seeded(None), 5), (data_loader, 13)],
)
def test_any_other_starts_the_epoch_afresh_and_says_so(loader, step, tmp_path):
    before = interrupted(loader(), tmp_path, step)
    with pytest.warns(UserWarning, match=f"from step {step} and that epoch starts afresh"):
        after = seen(loader(), tmp_path)
    assert after[:step] == before
    assert np.sort(np.reshape(after[step:], (4 - step // 8, 8))).tolist() == [[*range(8)]] * (
        4 - step // 8
    )
