"""Lists what the public docstrings leave out: python -m website.check [part of a path ...]"""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

import griffe

from website.public import constructor_signature, public_members, public_names

_SELF = ("self", "cls")


def gaps(x: Any) -> Iterator[str]:
    """What the docstring of a function, a class or a property lacks."""
    text = inspect.getdoc(x) if not inspect.isclass(x) else inspect.cleandoc(x.__doc__ or "")
    if not text:
        yield "has no docstring"
        return
    if not callable(x) or (inspect.isclass(x) and issubclass(x, BaseException)):
        return
    if text.startswith("The same as "):  # It names the function that describes its arguments.
        return
    sections = griffe.Docstring(text).parse("google", warnings=False)

    def described(*kinds: str) -> set[str]:
        entries = (entry for part in sections if part.kind.value in kinds for entry in part.value)
        return {entry.name.lstrip("*") for entry in entries if entry.description.strip()}

    signature = constructor_signature(x) if inspect.isclass(x) else inspect.signature(x)
    taken = {name for name in signature.parameters if name not in _SELF}
    if missing := taken - described("parameters", "attributes"):
        yield f"does not describe {', '.join(sorted(missing))}"
    if unknown := described("parameters") - taken:
        yield f"describes {', '.join(sorted(unknown))}, which it does not take"
    returns = not inspect.isclass(x) and signature.return_annotation not in (None, "None")
    returns &= "NoReturn" not in str(signature.return_annotation)
    if returns and not any(part.kind.value in ("returns", "yields") for part in sections):
        yield "does not say what it returns"


def findings() -> list[str]:
    """A line for each gap, which begins with the file that has it."""
    found = {}
    for name, x in public_names().items():
        if not (inspect.isclass(x) or inspect.isroutine(x)):
            continue
        each = [(x.__module__, name, x)]
        if inspect.isclass(x):
            each += [
                (getattr(member, "__module__", owner.__module__), f"{name}.{key}", member)
                for key, member, owner in public_members(x)
            ]
        for module, title, member in each:
            for gap in gaps(member):
                file = f"{module.replace('.', '/')}.py"
                found.setdefault(
                    (getattr(member, "__func__", member), gap), f"{file}: {title} {gap}"
                )
    return sorted(found.values())


if __name__ == "__main__":
    lines = [x for x in findings() if any(part in x.split(":")[0] for part in sys.argv[1:] or [""])]
    print("\n".join(lines) or "Every docstring is complete.")
    sys.exit(bool(lines))
