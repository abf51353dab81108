"""Selection by name with globs: shell patterns, in which `*` also matches dots."""

import fnmatch
from collections.abc import Collection, Sequence

from lampjax.core.errors import did_you_mean


def matches(name: str, glob: str) -> bool:
    return name == glob or fnmatch.fnmatchcase(name, glob)


def matching(globs: Sequence[str], names: Collection[str], noun: str = "parameter") -> set[str]:
    """The names that any of `globs` matches. A glob that matches none raises KeyError."""
    if not globs:
        raise TypeError(f"give at least one pattern; '*' matches every {noun}.")
    found: set[str] = set()
    for glob in globs:
        if not isinstance(glob, str):
            raise TypeError(f"a pattern is a string such as 'encoder.*', but got {glob!r}.")
        chosen = [glob] if glob in names else [name for name in names if matches(name, glob)]
        if not chosen:
            patterns = _patterns(names)
            nearest = patterns & {f"{glob}.*"} or patterns
            raise KeyError(f"no {noun} matches {glob!r}.{did_you_mean(glob, nearest)}")
        found.update(chosen)
    return found


def _patterns(names: Collection[str]) -> set[str]:
    """The globs to suggest for a typo: each name, and a pattern for each prefix and suffix."""
    patterns = set(names)
    for name in names:
        parts = name.split(".")
        for cut in range(1, len(parts)):
            patterns.add(".".join([*parts[:cut], "*"]))
            patterns.add(".".join(["*", *parts[cut:]]))
    return patterns
