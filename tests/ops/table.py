"""One sample call of every public op. The tests of what all ops have in common run from it."""

import functools
import operator

import jax
import numpy as np

import lampjax as lj

_rng = np.random.default_rng(0)
KEY = jax.random.key(0)
#: For tests that run a program once or twice, and so spend their time compiling it.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def real(*shape):
    """Distinct numbers that even bfloat16 holds exactly, and that miss every op's kinks."""
    odd = 2 * _rng.choice(np.arange(-60, 60), int(np.prod(shape)), replace=False) + 1
    return (odd / 64).reshape(shape).astype(np.float32)


def unit(*shape):
    return np.abs(real(*shape)) / 2


def definite(n):
    return real(n, n) / 4 + 2 * np.eye(n, dtype=np.float32)


def ints(*values):
    return np.array(values, np.int32)


class Axis(int):
    """An axis of a tensor of rank `ndim`, which the tests also count from the end."""

    def __new__(cls, axis, ndim=2):
        self = super().__new__(cls, axis)
        self.from_end = axis - ndim
        return self


class Sample:
    """A call whose NumPy arguments the tests replace.

    `batch` lists the tensors that may have further leading axes (by default, all). `partial` is for
    an op that does not read every entry, `true_gradient=False` for one that alters gradients, and
    `index` says whether an integer argument is an "id", never negative, or a "position".
    """

    def __init__(
        self,
        name,
        *args,
        batch=None,
        partial=False,
        true_gradient=True,
        index=None,
        **kwargs,
    ):
        self.name, self.partial, self.true_gradient = name, partial, true_gradient
        self.index = index
        self._leaves, self._structure = jax.tree.flatten((args, kwargs))
        self.tensors = [x for x in self._leaves if isinstance(x, np.ndarray)]
        self.floats = [i for i, x in enumerate(self.tensors) if x.dtype.kind == "f"]
        self.batch = range(len(self.tensors)) if batch is None else batch

    def __call__(self, *tensors, from_end=False):
        given = iter(tensors)

        def filled(x):
            if isinstance(x, Axis):
                return x.from_end if from_end else int(x)
            return next(given) if isinstance(x, np.ndarray) else x

        args, kwargs = self._structure.unflatten(map(filled, self._leaves))
        return operator.attrgetter(self.name)(lj)(*args, **kwargs)

    def on_floats(self, *floats):
        """The bare result, with the float tensors replaced."""
        given = dict(zip(self.floats, floats, strict=True))
        return self(*(given.get(i, x) for i, x in enumerate(self.tensors))).value


S, NO, FIRST = Sample, (), (0,)
X, P, CUBE, IMAGES = real(2, 3), unit(2, 3), real(2, 3, 4), real(1, 4, 4, 2)
# Off X's grid, so that no difference between the two lands on a kink or a tie.
Y = real(2, 3) / 2
MASK = np.array([[True, False, True], [False, True, False]])
LABELS, A1 = ints(2, 0), Axis(1)

UNARY = """abs atan cos cube elu erf exp floor gelu hard_swish isfinite isnan leaky_relu negative
relu round selu sigmoid sign silu sin softplus softsign square swish1 tanh row_sum col_sum"""
BINARY = """add divide floor_divide maximum minimum multiply remainder subtract
dot_product huber_distance l1_distance pairwise_rank_loss squared_distance trace_of_product"""
ALONG_AN_AXIS = """argmax argmin cumsum flip l2_norm log_softmax logsumexp max mean min normalize
softmax sparsemax squared_norm std sum var variance"""

TABLE = [
    *(S(name, X) for name in UNARY.split()),
    *(S(name, X, Y) for name in BINARY.split()),
    *(S(name, X, A1) for name in ALONG_AN_AXIS.split()),
    *(S(name, P) for name in ("lgamma", "log", "log1p", "sqrt", "tan")),
    *(S(name, MASK, A1) for name in ("all", "any")),
    S("pow", P, Y),
    S("clip", X, -0.5, 1),
    S("where", MASK, X, Y, partial=True),
    S("mask_fill", X, MASK, 2.0, partial=True),
    S("make_boolean_mask", X, 2),
    S("cast", X, "int32", partial=True),
    S("map2", X, Y, lambda a, b: a * a * b),
    # Reductions and normalisation
    S("moment", X, 3, A1),
    S("squared_frobenius", X, batch=NO),
    S("average", [X, Y]),
    S("top_k", X, 2, A1),
    S("layer_norm", X, real(3), real(3), axis=A1, batch=FIRST),
    S("rms_norm", X, real(3), axis=A1, batch=FIRST),
    S("group_norm", CUBE, 2, real(4), real(4), batch=NO),
    S("l2_normalize", X, A1),
    S("weight_norm", X, real(2, 1), A1),
    # Losses
    *(S(name, X, Y, "none") for name in ("l1_loss", "mse_loss", "smooth_l1_loss")),
    S("binary_cross_entropy_with_logits_loss", X, P, reduction="none"),
    S("cross_entropy", -P, Y),
    S("nll_loss", -P, LABELS, reduction="none", partial=True, index="id"),
    S(
        "linear_cross_entropy",
        X,
        P.T,
        ints(1, 0),
        reduction="none",
        batch=(0, 2),
        index="id",
    ),
    S("kl_divergence", -P, np.log(np.float32([[0.98, 0.01, 0.01]] * 2)), "none", log_target=True),
    S(
        "ctc_loss",
        CUBE,
        ints(3, 3),
        ints(1, 2, 3, 3).reshape(2, 2),
        ints(2, 1),
        batch=NO,
    ),
    S("softmax_cross_entropy", X, LABELS, reduction="none", index="id"),
    S("pick_neg_log_softmax", X, LABELS, index="id"),
    S("hinge", X, LABELS, 0.7, index="id"),
    S("hinge_dim", X, ints(1, 0, 1), Axis(0), 0.7, index="id"),
    S("sparsemax_loss", X, LABELS, batch=FIRST, index="id"),
    S("log_softmax", X, A1, restrict=LABELS, batch=FIRST, partial=True, index="id"),
    S("binary_log_loss", P, unit(2, 3)),
    S("poisson_loss", X, ints(0, 1, 4), batch=FIRST),
    S("cosine_similarity", X, Y, A1),
    S("euclidean_distance", X, Y, A1),
    # Shapes
    *(S(name, X, (3, -1), batch=NO) for name in ("reshape", "view")),
    *(S(name, X, Axis(1, 3)) for name in ("expand_dims", "unsqueeze")),
    S("flatten", CUBE, Axis(0, 3), Axis(1, 3)),
    S("flatten_last_dimensions", CUBE, 2),
    S("transpose", X, Axis(0), A1),
    S("t", X, batch=NO),
    S("permute", X, (A1, Axis(0)), batch=NO),
    S("squeeze", real(2, 1), A1),
    S("expand", X, (2, -1, 3), batch=NO),
    S("expand_as", real(1, 3), X, partial=True),
    S("replicate", X, Axis(1, 3), 2),
    *(S(name, [X, Y], A1) for name in ("concatenate", "unchunk")),
    S("stack", [X, Y], Axis(1, 3)),
    S("cat", X, Y, A1),
    S("pad", X, ((1, 0), (0, 2)), 1.5, batch=NO),
    # Indexing
    S("select", X, A1, 2, partial=True),
    S("slice", X, A1, 1, 2, partial=True),
    S("pick_range", X, 0, 2, A1, partial=True),
    S("strided_select", X, (1, 2), batch=NO, partial=True),
    S("as_strided", X, (2, 2), (1, 1), 1, batch=NO, partial=True),
    S("pick", X, LABELS, A1, partial=True, index="id"),
    S("index_select", X, A1, ints(2, 2, 0), batch=FIRST, partial=True, index="position"),
    S("select_rows", X, ints(1, 1, 0), batch=FIRST, index="position"),
    S("select_cols", X, LABELS, batch=FIRST, partial=True, index="position"),
    S("lookup", X, ints(1, 1, 0), batch=(1,), index="id"),
    S("index_add", X, ints(3, 0, 3), A1, 4, batch=FIRST, index="id"),
    S("scatter_add", X, ints([3, 0, 3], [1, 2, 0]), A1, 4, index="id"),
    S("index_fill", X, LABELS, A1, 2.0, batch=FIRST, partial=True, index="position"),
    S("mask_select", X, MASK, size=4, batch=NO, partial=True),
    S("repeat_interleave", X, ints(2, 1, 1), A1, size=5, batch=FIRST),
    S("one_hot", LABELS, 3, index="id"),
    S("sparse_input", real(2), LABELS, (2, 2), batch=NO, index="id"),
    # Products and linear algebra
    S("matmul", X, real(3, 2)),
    S("mm", X, real(3, 2), batch=NO),
    S("bmm", CUBE, real(2, 4, 1), batch=NO),
    S("grouped_matmul", X, np.stack([CUBE[0, :, :2], CUBE[1, :, :2]]), ints(1, 1), batch=NO),
    S("linear", X, real(3, 2), real(2), batch=FIRST),
    S("einsum", "...ij,...kj->...ik", X, Y),
    S("affine_transform", [real(2, 2), X, real(3, 2)]),
    S("colwise_add", X, real(2)),
    S("contract3d_1d", CUBE, real(4), X),
    S("contract3d_1d_1d", CUBE, real(4), real(3), real(2)),
    S("diag", real(3), 1, batch=NO),
    S("cross", X, Y, A1),
    *(S(name, definite(3)) for name in ("cholesky", "inv", "logdet")),
    S("pinv", definite(3)[:2]),
    S("solve", definite(2), X),
    S("cholesky_solve", X, definite(2), partial=True),
    # Sequences and images
    S("conv1d", CUBE, real(2, 4, 2), real(2), batch=NO),
    S("conv2d", IMAGES, real(2, 2, 2, 2), real(2), batch=NO),
    S("conv3d", IMAGES[None], real(1, 2, 2, 2, 1), real(1), batch=NO),
    S("resize", IMAGES, (3, 5), "cubic"),
    S("conv2d_transpose", IMAGES, real(2, 2, 2, 1), real(1), stride=2, batch=NO),
    *(S(name, IMAGES, 2, batch=NO) for name in ("avg_pool2d", "max_pool2d")),
    S("attention", real(1, 2, 2, 2), real(1, 3, 1, 2), real(1, 3, 1, 2), batch=NO),
    S("filter1d_narrow", CUBE, real(2, 4, 2), batch=FIRST),
    *(S(name, CUBE, 2, Axis(2, 3)) for name in ("fold_rows", "kmax_pooling", "kmh_ngram")),
    # Random
    *(S(name, X, 0.3, key=KEY, batch=NO) for name in ("block_dropout", "dropout", "dropout_batch")),
    S("dropout_dim", X, A1, 0.3, key=KEY, batch=NO),
    S("noise", X, 0.3, key=KEY, batch=NO),
    *(S(f"random.{name}", KEY, (2, 3)) for name in ("bernoulli", "gumbel", "normal", "uniform")),
    # Gradient control and constructors
    *(S(name, X, true_gradient=False) for name in ("flip_gradient", "stop_gradient")),
    S("zip_backward", X, lambda g: g * g, true_gradient=False),
    S("assign", real(4), X, partial=True),
    *(S(name, (2, 3)) for name in ("convert_axes_to_tensor", "ones", "zeros")),
    *(S(name, 2) for name in ("eye", "scalar")),
    S("full", (2, 3), 1),
    S("vector", [1, 2]),
    S("matrix", [1, 2], 2, 1),
]

#: Public names that do not return one tensor, and have tests of their own.
NOT_OPS = {"bare", "lift", "random", "split"}
