"""Options and edge rules, against formulas in NumPy and results worked out on paper."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lampjax as lj
from tests.ops.table import definite, real

INF, NAN = np.inf, np.nan
X, CUBE, SPD = real(2, 3), real(2, 3, 4), definite(3) @ definite(3).T
SOFT = np.exp(CUBE) / np.exp(CUBE).sum((0, 2), keepdims=True)
BYTES = np.array([44, 200], np.uint8)
BATCH = np.stack([definite(3), definite(3)])
FLOOR = 126 * np.log(2)

VALUES = [
    (lambda: lj.pow([-2.0, 0.0], 3.0), [-8, 0]),
    (lambda: lj.pow([-2.0, 0.0], [2.0, 0.0]), [4, 1]),
    (lambda: lj.pow([2, 4], -1), [0.5, 0.25]),
    (lambda: lj.pow(2, [-1, 3]), [0.5, 8]),
    (lambda: lj.add(BYTES, 300), [344, 500]),
    (lambda: lj.make_boolean_mask(BYTES, 300), [False, False]),
    (lambda: lj.clip(BYTES, -1, 300), BYTES),
    (lambda: lj.multiply([2.0], 10**10), [2e10]),
    (lambda: lj.divide(np.float16([1024]), 2**17), [2**-7]),
    (lambda: lj.multiply(np.float16([2**-10]), 131072.0), [128]),
    (lambda: lj.clip(X, max=0.0), np.minimum(X, 0)),
    (lambda: lj.clip([0, 5], 0.5), [0.5, 5]),
    (lambda: lj.clip(X, min=X[0]), np.maximum(X, X[0])),
    (lambda: lj.leaky_relu([-1.0, 1.0], 3.0), [-3, 1]),
    (lambda: lj.cast(lj.Variable([-1.9, 2.9]), "int32"), [-1, 2]),
    (lambda: lj.cast(np.array([1.7e9 + 1]), "float32"), [1.7e9]),
    (lambda: lj.map2(X, X[0], lambda a, b: lj.maximum(a, b)), np.maximum(X, X[0])),
    (lambda: lj.sum(np.zeros((0, 2)), 0), [0, 0]),
    (lambda: lj.sum([True, True, False]), 2),
    (lambda: lj.cumsum(np.uint8([200, 200])), [200, 400]),
    (lambda: lj.mean([1, 2]), 1.5),
    (lambda: lj.max(CUBE, [0, -1], True), CUBE.max((0, 2), keepdims=True)),
    (lambda: lj.argmax([[1.0, 3.0], [3.0, 0.0]]), 1),
    (lambda: lj.logsumexp([[-INF, -INF], [INF, 0], [-1000, -INF]], 1), [-INF, INF, -1000]),
    (lambda: lj.var([1e4, 1e4 + 1, 1e4 + 2, 1e4 + 3]), 1.25),
    (lambda: lj.std(CUBE, (0, 2), ddof=1), CUBE.std((0, 2), ddof=1)),
    (lambda: lj.moment(X, 2, 0, True, n=5), (X**2).sum(0, keepdims=True) / 5),
    (lambda: lj.col_sum(CUBE), CUBE.sum(1, keepdims=True)),
    (lambda: lj.l2_norm([[3e30, 4e30], [3e38, 0], [INF, 1]]), [5e30, 3e38, INF]),
    (lambda: lj.l2_norm([3e-30, 4e-30]) * 1e30, 5),
    (lambda: lj.average([X, X[0], 1.0]), (X + X[0] + 1) / 3),
    (lambda: lj.top_k([1, 3, 2], 0), []),
    (lambda: lj.softmax(CUBE, (0, -1)), SOFT),
    (lambda: lj.softmax([[-INF, -INF], [-1000, 1000]]), [[0, 0], [0, 1]]),
    (lambda: lj.log_softmax([-1000.0, 1000.0]), [-2000, 0]),
    (lambda: lj.log_softmax(X, 0, restrict=[1]), [[-INF] * 3, [0] * 3]),
    (lambda: lj.log_softmax(X, restrict=[False, True, False]), [[-INF, 0, -INF]] * 2),
    (lambda: lj.sparsemax([[1000, 1000.5], [-INF, 0]]), [[0.25, 0.75], [0, 1]]),
    (lambda: lj.sparsemax([[1, 1.5], [-3, -3]], None), [[0.25, 0.75], [0, 0]]),
    (lambda: lj.sparsemax([[1, 0], [1.5, 9]], 0), [[0.25, 0], [0.75, 1]]),
    (lambda: lj.layer_norm([1e4, 1e4 + 2]), [-1, 1]),
    (lambda: lj.mse_loss([[1], [2], [3]], [1, 2, 3]), 0),
    (lambda: lj.l1_loss([0.5, 0.5], [[True], [False]], "sum"), 1),
    (lambda: lj.smooth_l1_loss(X, 0 * X, "none", 0), np.abs(X)),
    (lambda: lj.binary_cross_entropy_with_logits_loss([[-1000], [1000]], [1, 1]), 500),
    (lambda: lj.binary_cross_entropy_with_logits_loss([-INF, INF], [0, 1]), 0),
    (lambda: lj.binary_log_loss([[1.0], [0.0], [1.0]], [1, 0, 0]), [0, 0, FLOOR]),
    (lambda: lj.binary_log_loss([0.0], [0.5]), FLOOR / 2),
    (lambda: lj.poisson_loss([[-INF], [0.0]], [0, 3]), [0, 1 + np.log(6)]),
    (lambda: lj.cross_entropy(-abs(X), [0, 1, 0]), abs(X[:, 1])),
    (lambda: lj.pick_neg_log_softmax([[1e4, 0, -INF]] * 2, 1), [1e4, 1e4]),
    (lambda: lj.hinge([[0.0, 1.0, -INF]] * 2, 0, 2.0), [3, 3]),
    (lambda: lj.hinge_dim([[0.0, 1.0, 3.0]], [1], axis=1), [3]),
    (lambda: lj.sparsemax_loss([1000.0, 1000.0, -INF], [0]), 0.25),
    (lambda: lj.flatten(2.0), [2]),
    (lambda: lj.flatten(np.zeros((2, 0, 3)), 1), np.zeros((2, 0))),
    (lambda: lj.expand(X[:, :1], 2, -1, 3), np.broadcast_to(X[:, :1], (2, 2, 3))),
    (lambda: lj.replicate(X, -1, 2), np.stack([X, X], -1)),
    (lambda: lj.unsqueeze(X, (0, -1)), X[None, :, :, None]),
    (lambda: lj.stack([1.0, lj.Variable(2.0)]), [1, 2]),
    (lambda: lj.stack(lj.split(CUBE, 2, -1)), np.stack(np.split(CUBE, 2, -1))),
    (lambda: lj.slice(X, 1, 3, 0), X[:, 3:]),
    (lambda: lj.slice(X, -1, 1), X[:, 1:2]),
    (lambda: jax.jit(lambda i: lj.slice(X, 1, i, 2))(1), X[:, 1:]),
    (lambda: jax.jit(lambda i: lj.slice(X, 1, i, 2))(2), np.full((2, 2), NAN)),
    (lambda: jax.jit(lambda i: lj.select(X, 1, i))(-1), X[:, -1]),
    (lambda: jax.jit(lambda i: lj.select(X, 1, i))(3), [NAN, NAN]),
    (lambda: lj.pick_range(X, -2, 3), X[:, 1:]),
    (lambda: lj.strided_select(CUBE, [1, 2], [1], [2, 3, -1]), CUBE[1:2, :3:2, :-1]),
    (lambda: lj.strided_select(X, [1, -1]), X[:, ::-1]),
    (lambda: lj.as_strided([1, 2, 3], (2, 2), (0, -1), 2), [[3, 2], [3, 2]]),
    (lambda: lj.pick(CUBE, [3, 0, 1]), CUBE[:, [0, 1, 2], [-1, 0, 1]]),
    (lambda: lj.index_select(X, 1, []), X[:, :0]),
    (lambda: lj.lookup(CUBE, [[1], [0]]), CUBE[np.array([[1], [0]])]),
    (lambda: lj.lookup(X, np.uint8([1])), X[1:]),
    (lambda: lj.index_add([True, True], [1, 1], 0, 2), [0, 2]),
    (lambda: lj.index_fill(X, [], 0, 1), X),
    (lambda: lj.mask_select(X, [True, False, True]), X[:, ::2].ravel()),
    (lambda: lj.mask_select(X, X > 9), []),
    (lambda: lj.mask_select(X, X < 9, size=2), X[0, :2]),
    (lambda: lj.mask_select([NAN, 1.0], [False, True], size=3), [1, 0, 0]),
    (lambda: lj.repeat_interleave(X, 2, -1), X.repeat(2, -1)),
    (lambda: jax.jit(lambda x: lj.repeat_interleave(x, 2))(X), X.repeat(2, 0)),
    (lambda: lj.repeat_interleave([1.0, 2.0, 3.0], [0, 3, 1], size=2), [2, 2]),
    (lambda: lj.repeat_interleave([1.0, 2.0], [0, 0]), []),
    (lambda: lj.one_hot(1, 2, "bool"), [False, True]),
    (lambda: lj.sparse_input([], [], (2,), 3), [3, 3]),
    (lambda: lj.matmul(X[0], CUBE), X[0] @ CUBE),
    (lambda: lj.affine_transform([X]), X),
    (lambda: lj.contract3d_1d(CUBE, CUBE[0]), np.einsum("ijk,bk->bij", CUBE, CUBE[0])),
    (lambda: lj.diag([1.0, 2.0], -1), np.diag([1, 2], -1)),
    (lambda: lj.diag(X, 1), np.diag(X, 1)),
    (lambda: lj.cross(CUBE, X[0, :, None], 1), np.cross(CUBE, X[0, None, :, None], axis=1)),
    (lambda: lj.logdet([[[1, 2], [2, 4]], [[0, 1], [1, 0]], [[0, -1], [1, 0]]]), [-INF, NAN, 0]),
    (lambda: lj.pinv(np.diag([1, 1e-3]), 1e-2), np.diag([1, 0])),
    (lambda: lj.cholesky(SPD), np.linalg.cholesky((SPD + SPD.T) / 2)),
    (lambda: lj.solve(BATCH, X[0]), np.linalg.solve(BATCH, X[0])),
    (lambda: lj.solve(BATCH, X.T), np.linalg.solve(BATCH, X.T)),
    (lambda: lj.cholesky_solve([1.0, 2.0], [[1, NAN], [1, 1]]), [0, 1]),
    (lambda: lj.kmax_pooling([[1.0], [1.0], [5.0]], 2), [[1], [5]]),
    (lambda: lj.kmh_ngram(X, 2), X.sum(0, keepdims=True)),
    (lambda: lj.vector(np.array([1.7e9 + 1]), "float32"), [1.7e9]),
]

# The function, the point, and the gradient of the result's sum there.
GRADIENTS = [
    (lambda x: lj.pow(x, 2), [-3, 0], [-6, 0]),
    (lambda x: lj.pow(x, 0), [0], [0]),
    (lambda x: lj.pow(x, [0.0, 1.0, 3.0]), [0, 0, -1], [0, 1, 3]),
    (lambda x: lj.minimum(x, 1) + 2 * lj.maximum(1, x), [1], [1.5]),
    (lambda x: lj.abs(x) + lj.relu(x), [0], [0]),
    (lambda x: lj.elu(x, 0.5) + lj.leaky_relu(x), [0], [1.5]),
    (lambda x: lj.clip(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
    (lambda x: lj.where(x > 0, lj.sqrt(x), 0), [-1], [NAN]),
    (lambda x: lj.max(x) - lj.min(x), [2, 2, 0, 0, 0], [1 / 2] * 2 + [-1 / 3] * 3),
    (lj.logsumexp, [-INF, -INF], [0, 0]),
    (lj.std, [0.1] * 7, [0] * 7),
    (lambda x: lj.l2_norm(x) ** 2 + lj.euclidean_distance(x, x), [0, 0], [0, 0]),
    (lj.l2_norm, [3e30, 4e30], [0.6, 0.8]),
    (lambda x: lj.top_k(x, 2) * [1, 2], [3, 3, 3], [1, 2, 0]),
    (lambda x: lj.top_k(x, 1), [-0.0, 0], [1, 0]),
    (lambda x: lj.kmax_pooling(x, 2, 0), [1, 1, 5], [1, 0, 1]),
    (lambda x: lj.softmax(x)[0], [0, 0, -INF], [0.25, -0.25, 0]),
    (lambda x: lj.log_softmax(x, restrict=[0, 1]) * [1, 0, INF], [0, 0, 5], [0.5, -0.5, 0]),
    (lambda x: lj.l1_loss(x, [1.0]) + lj.l1_distance(x, [1.0]), [1], [0]),
    (lambda x: lj.smooth_l1_loss(x, [0, 0], "sum", 0), [0, 2], [0, 1]),
    (lambda x: lj.binary_cross_entropy_with_logits_loss(x, [1, 1]), [-1000, 0], [-0.5, -0.25]),
    (lambda x: lj.binary_cross_entropy_with_logits_loss([1.0], [1], x), [2], [0]),
    (lambda x: lj.nll_loss(x[None], [1]), [-INF, 0], [0, -1]),
    (lambda x: lj.softmax_cross_entropy(x[None], [1]), [1e4, 0, -INF], [1, -1, 0]),
    (lambda x: lj.softmax_cross_entropy(x[None], [-100]), [1, 2], [0, 0]),
    (lambda x: lj.cross_entropy(x, [0, 1]), [-INF, 0], [0, -1]),
    (lambda x: lj.pick_neg_log_softmax(x, 1), [1e4, 0, -INF], [1, -1, 0]),
    (lambda x: lj.hinge(x, 0), [1, 0, 1], [-1, 0, 1]),
    (lambda x: lj.pairwise_rank_loss(x, 0), [1, 0], [0, -1]),
    (lambda x: lj.sparsemax_loss(x, [0]), [1, 1.5, -INF], [-0.75, 0.75, 0]),
    (lambda x: lj.binary_log_loss(x, [0.5, 0.5]), [0, 1], [0.5, -0.5]),
    (lambda x: lj.mask_select(x, [False, True], size=3), [1, 2], [0, 1]),
    (lambda x: lj.repeat_interleave(x, [0, 2], size=5), [1, 2], [0, 2]),
    (lambda x: lj.cholesky_solve([1.0, 1.0], x), [[1, 5], [0, 1]], [[-2, 0], [-2, -2]]),
    (lambda x: lj.assign(x, 2.0) + lj.expand_as(1.0, x), [1, 2], [0, 0]),
    (lambda x: lj.full((3,), x), 2, 3),
    (lambda x: lj.vector([x[0], 2 * x[0]]), [1], [3]),
    (lambda x: lj.zip_backward(x, lambda g: g * g) * [2, 3], [1, 1], [4, 9]),
]


def agree(got, want):
    assert got.shape == np.shape(want)
    np.testing.assert_allclose(got.astype(float), np.asarray(want, float), rtol=1e-4, atol=1e-5)


def by_line(rows):
    return [pytest.param(*row, id=f"{row[0].__code__.co_firstlineno}") for row in rows]


@pytest.mark.parametrize(("compute", "want"), by_line(VALUES))
def test_value(compute, want):
    agree(compute().numpy(), want)


@pytest.mark.parametrize(("f", "point", "want"), by_line(GRADIENTS))
def test_gradient(f, point, want):
    gradient = jax.jit(jax.grad(lambda x: f(lj.Variable(x)).sum().value))(np.float32(point))
    agree(np.asarray(gradient), want)


@pytest.mark.parametrize(
    ("f", "curvature"),
    [
        (lambda x: lj.pow(x, 2.0), 2),
        (lambda x: lj.smooth_l1_loss(x, 0.0, beta=0.5), 2),
        (lambda x: lj.huber_distance(x[None], 0.0), 1),
        (lambda x: lj.binary_cross_entropy_with_logits_loss(x, 1), 0.25),
    ],
)
def test_second_derivative_at_zero(f, curvature):
    assert jax.jit(jax.hessian(lambda x: f(x).value))(0.0) == pytest.approx(curvature)


def test_zip_backward_under_transforms():
    def loss(x, limit):
        return (lj.zip_backward(x, lambda g: lj.clip(g, -limit, limit)) ** 2).value

    xs, limits = np.float32([1, 5]), np.float32([3, 4])
    agree(jax.vmap(jax.grad(jax.jit(loss)))(xs, limits), [2, 4])
    agree(jax.grad(lambda xs: jax.vmap(loss)(xs, limits).sum())(xs), [2, 4])
    agree(jax.grad(lambda x: jax.vmap(loss, (None, 0))(x, limits).sum())(5.0), 7)
    agree(jax.vmap(jax.jacfwd(jax.grad(loss)))(xs, limits), [2, 0])
    agree(jax.vmap(jax.jacfwd(loss))(xs, limits), [2, 10])


def test_a_mapped_file_is_read_only_where_asked(tmp_path):
    table = np.memmap(tmp_path / "table", np.int64, "w+", shape=(2**17, 2))
    table[5], table[6] = (1, 2), 2**40  # Converting the whole table would raise.
    for row in (lj.lookup(table, 5), lj.select(table, 0, 5), lj.select_rows(table, [5])[0]):
        assert row.tolist() == [1, 2]
    with pytest.raises(ValueError, match="slice: .* does not fit"):
        lj.slice(table, 0, 5, 2)
    with pytest.raises(IndexError, match="lookup: id -1"):
        lj.lookup(table, [-1])


def test_lift_wraps_every_result():
    q, r = lj.lift(jnp.linalg.qr)(lj.Constant(X))
    assert type(q) is type(r) is lj.Variable
    agree((q @ r).numpy(), X)


@pytest.mark.parametrize(
    "f",
    [
        lj.max,
        lambda x: x.min(0),
        lambda x: lj.maximum(x, 0.5),
        lambda x: lj.minimum(0.5, x),
        lambda x: x.relu().clip(0, 1),
        lambda x: x.top_k(1),
        lambda x: x.logsumexp(),
        lambda x: x.l2_norm(),
        lambda x: lj.hinge(x, 0),
        lambda x: lj.max_pool2d(x[None, :, :, None], 2),
        lambda x: lj.max_pool2d(x[None, :, :, None], 3, stride=2),
    ],
)
def test_a_nan_survives_the_kernels_for_large_tensors(f):
    x = np.ones((256, 512), np.float32)
    x[7, 77] = NAN
    assert np.isnan(jax.jit(lambda x: f(x).sum())(lj.Variable(x)).item())


def test_ctc_takes_the_paddings_of_optax_and_refuses_what_has_no_alignment():
    logits, labels = np.random.default_rng(0).normal(size=(2, 4, 3)), np.array([[1, 1], [2, -100]])
    paddings = np.float32([[0, 0, 0, 1], [0, 0, 1, 1]]), np.float32([[0, 0], [0, 1]])
    wanted = lj.ctc_loss(logits, [3, 2], labels, [2, 1])
    assert lj.ctc_loss(logits, paddings[0], labels, paddings[1]) == wanted
    for lengths, given, message in [
        ([2, 2], labels, "too few frames"),
        ([5, 2], labels, "from 0 to 4"),
        (1 - paddings[0], labels, "1 after the end"),
        ([3, 2], labels - 1, "is the blank"),
        ([3, 2], labels + 1, "label 3"),
    ]:
        with pytest.raises(IndexError, match=message):
            lj.ctc_loss(logits, lengths, given, [2, 1])


def test_kl_divergence_takes_only_distributions():
    logs = np.log([[0.5, 0.25, 0.25]])
    assert lj.kl_divergence(logs, logs, log_target=True) == 0
    for x, target, message in [(logs, logs, "log_target"), (-logs, np.exp(logs), "above 0")]:
        with pytest.raises(ValueError, match=message):
            lj.kl_divergence(x, target)


@pytest.mark.parametrize("shapes", [((4, 1, 5), (3, 5)), ((5,), (2, 5)), ((2, 1), (2, 5))])
@pytest.mark.parametrize("axis", [0, -1])
def test_cosines_broadcast_as_if_their_vectors_were_repeated(shapes, axis):
    x, y = (np.random.default_rng(len(shape)).normal(size=shape) for shape in shapes)
    a, b = np.broadcast_arrays(x, y)
    expected = (a * b).sum(axis) / np.linalg.norm(a, axis=axis) / np.linalg.norm(b, axis=axis)
    np.testing.assert_allclose(lj.cosine_similarity(x, y, axis), expected, atol=1e-6)
