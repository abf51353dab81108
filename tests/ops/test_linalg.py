"""A NaN in a matrix gives NaN, for that matrix only, even if the solver loses it as a GPU's can."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lampjax as lj
from tests.ops.table import definite, real

A, B = np.stack([definite(3) @ definite(3).T] * 2), real(2, 3, 2)
OPS = {
    "inv": lj.inv,
    "pinv": lj.pinv,
    "logdet": lj.logdet,
    "cholesky": lambda a: lj.cholesky(a)[(..., *np.tril_indices(3))],
    "solve": lambda a: lj.solve(a, B),
    "solve for a vector": lambda a: lj.solve(a, B[0, :, 0]),
    "cholesky_solve": lambda a: lj.cholesky_solve(B, a),
}


@pytest.fixture(autouse=True)
def solvers_that_lose_nan(monkeypatch):
    def losing(solver):
        return lambda *arrays, **options: solver(*map(jnp.nan_to_num, arrays), **options)

    for name in ("inv", "pinv", "slogdet", "cholesky", "solve"):
        monkeypatch.setattr(jnp.linalg, name, losing(getattr(jnp.linalg, name)))
    monkeypatch.setattr(jax.lax.linalg, "triangular_solve", losing(jax.lax.linalg.triangular_solve))
    with jax.disable_jit():  # No compiled op may hide the stand-ins, or keep them.
        yield


@pytest.mark.parametrize("name", OPS)
def test_a_nan_spoils_its_own_matrix(name):
    spoiled = A.copy()
    spoiled[1, 2, 1] = np.nan
    found = OPS[name](spoiled).numpy()
    assert np.isnan(found[1]).all()
    assert np.isfinite(found[0]).all()
    np.testing.assert_array_equal(found[0], OPS[name](A).numpy()[0])


@pytest.mark.parametrize("solve", [lambda b: lj.solve(A, b), lambda b: lj.cholesky_solve(b, A)])
def test_a_nan_in_a_right_hand_side_spoils_its_own_column(solve):
    spoiled, wanted = B.copy(), solve(B).numpy().copy()
    spoiled[1, 2, 0] = wanted[1, :, 0] = np.nan
    np.testing.assert_array_equal(solve(spoiled), wanted)


def test_cholesky_solve_ignores_a_nan_in_the_upper_triangle():
    factor = np.where(np.tri(3, dtype=bool), A, np.float32(np.nan))
    np.testing.assert_array_equal(lj.cholesky_solve(B, factor), lj.cholesky_solve(B, A))
