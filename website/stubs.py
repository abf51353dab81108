"""Writes the public interface as a package of stubs, named `lj`, for mkdocstrings to read.

The source alone would mislead it. Ops get their true signatures from a decorator, many methods
are made at import, and users write `lj.nn.Linear` for `lampjax.nn.linear.Linear`.
"""

import ast
import functools
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

from website.public import constructor_signature, is_ours, public_members, public_names


class _Text(str):
    """Source code, which a Signature prints as it is."""

    def __repr__(self) -> str:
        return str(self)


def write_stubs(folder: Path) -> None:
    names = public_names()
    # So that an annotation such as `Variable` links to that class.
    classes = [name.rpartition(".")[::2] for name, x in names.items() if inspect.isclass(x)]
    classes.append(("lj", "TensorLike"))
    for module in {name.rpartition(".")[0] for name in names}:
        own = {x.rpartition(".")[2]: y for x, y in names.items() if x.rpartition(".")[0] == module}
        parts = [f"from {home} import {name}" for home, name in classes if name not in own]
        parts += [_stub(name, x, list(names.values())) for name, x in own.items()]
        file = folder.joinpath(*module.split("."), "__init__.py")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("\n".join(parts), encoding="utf-8")


def description(name: str, x: Any) -> str:
    """The docstring of a function or a class, or the `#:` comment above any other value."""
    if inspect.isclass(x) or inspect.isroutine(x) or isinstance(x, property):
        return inspect.getdoc(x) or ""
    pattern = re.compile(rf"((?:^#: .*\n)+){name}\b *[:=]", re.MULTILINE)
    sources = (Path(__file__).parents[1] / "lampjax").rglob("*.py")
    for file in sources:
        if found := pattern.search(file.read_text(encoding="utf-8")):
            return found[1].replace("#: ", "").strip()
    raise ValueError(f"The public value {name} needs a comment that begins with `#:`.")


def _stub(name: str, x: Any, public: list[Any]) -> str:
    doc = repr(description(name, x))
    if inspect.isroutine(x):
        return f"def {name}{_signature(x)}: {doc}"
    if not inspect.isclass(x):
        return f"{name} = ...\n{doc}"
    bases = [base for base in x.__mro__[1:] if any(base is other for other in public)]
    self = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    arguments = constructor_signature(x)
    arguments = arguments.replace(parameters=[self, *arguments.parameters.values()])
    body = [doc, f"def __init__{_signature(x.__init__, arguments)}: ..."]
    for key, member, owner in public_members(x):
        if any(issubclass(base, owner) for base in bases):
            continue  # The base's own entry has it.
        is_op = any(member is other for other in public) and member.__name__ == key
        doc = repr(f"The same as [`lj.{key}`][lj.{key}]." if is_op else description(key, member))
        if isinstance(member, property | functools.cached_property):
            getter = member.fget if isinstance(member, property) else member.func
            body += ["@property", f"def {key}{_signature(getter)}: {doc}"]
        else:
            body.append(f"def {key}{_signature(member)}: {doc}")
    if issubclass(x, BaseException):
        bases = list(x.__bases__)
    header = f"class {name}({', '.join(base.__name__ for base in bases[:1])}):\n"
    return header + textwrap.indent("\n".join(body), "    ")


def _signature(f: Any, given: inspect.Signature | None = None) -> str:
    """The signature, with annotations and defaults as the source spells them where it can."""
    signature = given or inspect.signature(f)
    annotations, defaults = _spellings(f)

    def annotation(name: str, x: Any) -> Any:
        if x is signature.empty:
            return x
        text = x if isinstance(x, str) else annotations.get(name) or inspect.formatannotation(x)
        return _Text(re.sub(r"\b([a-z_]\w*\.)+", "", re.sub(r"ForwardRef\('(.*?)'\)", r"\1", text)))

    def default(p: inspect.Parameter) -> Any:
        if p.default is p.empty:
            return p.default
        text = defaults.get(p.name, repr(p.default))
        return _Text("..." if "<" in text else text)

    parameters = [
        p.replace(annotation=annotation(p.name, p.annotation), default=default(p))
        for p in signature.parameters.values()
    ]
    result = annotation("return", signature.return_annotation)
    return str(inspect.Signature(parameters, return_annotation=result))


def _spellings(f: Any) -> tuple[dict[str, str], dict[str, str]]:
    """By argument, the source of a function's annotations, and that of its defaults."""
    f = inspect.unwrap(f)
    if not (is_ours(f) and inspect.isfunction(f) and f.__code__.co_filename.endswith(".py")):
        return {}, {}
    node = ast.parse("if True:\n" + textwrap.indent(inspect.getsource(f), " ")).body[0].body[0]
    if not isinstance(node, ast.FunctionDef):
        return {}, {}
    every = [x for x in ast.walk(node.args) if isinstance(x, ast.arg)]
    annotations = {x.arg: x.annotation for x in every} | {"return": node.returns}
    positional = [*node.args.posonlyargs, *node.args.args][::-1]
    pairs = [*zip(positional, node.args.defaults[::-1], strict=False)]
    pairs += zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)

    def source(x: ast.expr) -> str:
        return x.value if isinstance(getattr(x, "value", None), str) else ast.unparse(x)

    # A default that is a private constant says less than its value does.
    defaults = {arg.arg: ast.unparse(x) for arg, x in pairs if x is not None}
    defaults = {name: x for name, x in defaults.items() if not x.startswith("_")}
    return {name: source(x) for name, x in annotations.items() if x is not None}, defaults
