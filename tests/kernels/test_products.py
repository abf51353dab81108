import jax
import numpy as np

import lampjax as lj


def test_a_narrow_projection_keeps_its_derivatives_in_every_mode():
    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=shape).astype(np.float32) for shape in ((2, 3, 128), (128, 2)))

    def derivatives(product):
        def loss(x, w):
            return jax.numpy.sin(product(x, w) / 10).sum()

        each = jax.vmap(jax.grad(loss, (0, 1)), (0, None))
        return jax.jit(lambda x, w: (jax.jvp(each, (x, w), (x, w)), jax.jacfwd(loss, 1)(x, w)))(
            x, w
        )

    ours, plain = derivatives(lambda x, w: lj.linear(x, w).value), derivatives(jax.numpy.matmul)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(plain), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)
