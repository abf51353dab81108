"""Adds advice to the errors that JAX raises when it refuses a Variable or a Scope.

JAX describes those mistakes in terms of pytrees, which does not tell a user what to change.
"""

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
#: Maps each piece of advice to the patterns that must all occur in JAX's message. Only the first
#: matching advice is added.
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
    """A `with` block that adds the advice, as a note, to any such error raised inside it."""
    try:
        yield
    except (TypeError, ValueError, IndexError) as error:
        if _REPAIRS.keys().isdisjoint(getattr(error, "__notes__", ())):
            for repair, patterns in _REPAIRS.items():
                if all(re.search(pattern, str(error)) for pattern in patterns):
                    error.add_note(repair)
                    break
        raise
