"""The repairs for JAX's errors about Variables and Scopes, which JAX words in terms of pytrees."""

import contextlib
import re
from collections.abc import Iterator

_BARE = "Take x.value, or wrap the function that gave it as lj.bare(f), which gives plain arrays."
NEEDS_AN_ARRAY = (
    f"A layer or an op gives a Variable, where JAX takes only a plain array. {_BARE} So write "
    "table[index.value] or lj.lookup(table, index); lj.grad(loss) or jax.grad(lj.bare(loss)); "
    "and value_fn=lj.bare(loss) for an optimizer's line search."
)
_DIFFERS = "JAX tells a Variable, which a layer or an op gives, from a plain array."
_VARIABLE = r"lampjax\.variable\.(Variable|Constant)|CustomNode\((Variable|Constant)\["
#: Each repair with the patterns that JAX's message must all hold. The first that fits is given.
_REPAIRS = {
    f"{_DIFFERS} lj.scan, lj.fori_loop and lj.while_loop take either. For JAX's loop, start the "
    f"carry as lj.Variable(x), or keep it plain. {_BARE}": (_VARIABLE, "carry|cond_fun|body_fun"),
    f"{_DIFFERS} lj.cond and lj.switch take either. For JAX's, make the branches agree. {_BARE}": (
        _VARIABLE,
        "branch",
    ),
    f"{_DIFFERS} lj.vjp takes either. For JAX's, make the two agree. {_BARE}": (_VARIABLE, "VJP"),
    f"{_DIFFERS} {_BARE}": (_VARIABLE, "structure|mismatch"),
    NEEDS_AN_ARRAY: (f"{_VARIABLE}|__jax_array__",),
    "JAX tells the params of a pass, a Scope, from a Registry such as a gradient. Pair a Registry "
    "with params.trainable, and put the result back with params.set(...).": (
        r"lampjax\.params\.scope\.Scope|CustomNode\(Scope\[",
        "Registry",
    ),
}


@contextlib.contextmanager
def explaining_refusals() -> Iterator[None]:
    """Adds the repair, as a note, to an error in which JAX refuses a Variable or a Scope."""
    try:
        yield
    except (TypeError, ValueError, IndexError) as error:
        if _REPAIRS.keys().isdisjoint(getattr(error, "__notes__", ())):
            for repair, patterns in _REPAIRS.items():
                if all(re.search(pattern, str(error)) for pattern in patterns):
                    error.add_note(repair)
                    break
        raise
