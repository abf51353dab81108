"""Shows Registries and Modules, as text and as HTML for a notebook."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lampjax.display import markup
from lampjax.display.stats import BINS, Stats, histogram, stats_of, unreadable
from lampjax.params import fields
from lampjax.params.parameter import Parameter
from lampjax.params.spec import Entry

if TYPE_CHECKING:
    from lampjax.params.module import Module

_MAX_HTML_BYTES = 190_000
#: A table with more rows than this draws its histograms in block characters, which take a third as
#: many bytes as SVG.
_MAX_SVG_ROWS = 300
_BAR_PIXELS = 60


def _role(entry: Entry) -> str:
    if entry.kind == "buffer":
        return "frozen buffer" if entry.frozen else "buffer"
    return (
        "frozen" if entry.frozen else "trainable" + (", sparse" if entry.kind == "lookup" else "")
    )


def _totals(entries: Sequence[Entry], leaves: Mapping[str, Any]) -> list[str]:
    sizes = {entry: math.prod(x.shape) for entry in entries if _is_array(x := leaves[entry.name])}
    totals = [markup.counted(len(entries), "entry", "entries")]
    if sizes:
        trainable = sum(size for entry, size in sizes.items() if entry.trainable)
        size = sum(size * leaves[entry.name].dtype.itemsize for entry, size in sizes.items())
        totals.append(markup.counted(sum(sizes.values()), "value"))
        totals += [f"{trainable:,} trainable", markup.size_in_bytes(size)]
    return totals


def _is_array(leaf: Any) -> bool:
    """Whether `leaf` is an array. A Registry of labels or masks has other leaves, such as str."""
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def registry_text(entries: Sequence[Entry], leaves: Mapping[str, Any]) -> str:
    """Lists names, shapes and flags. No values are read, so this never waits for the device."""
    rows = [
        (entry.name, f"{x.dtype}{x.shape}" if _is_array(x) else repr(x), _role(entry))
        for entry, x in zip(entries, leaves.values(), strict=True)
    ]
    lines = markup.text_table(("", "", ""), rows, limit=12).splitlines()[1:]
    return "\n  ".join([f"Registry({', '.join(_totals(entries, leaves))})", *lines])


def registry_html(entries: Sequence[Entry], leaves: Mapping[str, Any]) -> str:
    """A table with a row for each entry.

    Bars on a shared log scale make an entry with vanishing or exploding values stand out.
    """
    stats = {name: stats_of(np.asarray(x)) for name, x in leaves.items() if not unreadable(x)}
    sizes = [math.log10(found.rms) for found in stats.values() if found.rms]
    top = max(sizes, default=0)
    decades = max(top - min(sizes, default=0), 3)

    def cells(entry: Entry) -> Iterator[str]:
        x, found = leaves[entry.name], stats.get(entry.name)
        yield markup.text(entry.name)
        yield from map(markup.text, (x.shape, x.dtype) if _is_array(x) else (entry.shape, ""))
        yield _role(entry)
        if found is None:
            yield markup.text(unreadable(x) if _is_array(x) else repr(x))
            return
        yield _histogram(np.asarray(x), found, drawn=len(entries) <= _MAX_SVG_ROWS)
        ends = dict.fromkeys(_short(end) for end in (found.low, found.high) if end is not None)
        alarm = found.faults and markup.alarm(found.faults)
        yield ", ".join(filter(None, (" to ".join(ends), alarm)))
        yield "" if found.rms is None else _short(found.rms)
        if found.rms:
            length = 2 + (_BAR_PIXELS - 2) * (1 - (top - math.log10(found.rms)) / decades)
            yield f'<i style="width:{length:.0f}px"></i>'
        else:
            yield ""

    facts = _totals(entries, leaves)
    if spoiled := sum(bool(found.faults) for found in stats.values()):
        facts.append(markup.alarm(f"NaN or inf in {markup.counted(spoiled, 'entry', 'entries')}"))
    header = ("name", "shape", "dtype", "role", "values", "range", "rms", "log scale")
    rows = markup.within_size([markup.row(cells(entry)) for entry in entries], _MAX_HTML_BYTES)
    return markup.frame("Registry", facts, markup.table(header, rows) if rows else "")


def _short(x: float) -> str:
    return str(x) if isinstance(x, int) else f"{x:.3g}"


def _histogram(x: Any, stats: Stats, drawn: bool) -> str:
    counts = histogram(x, stats, BINS if drawn else 8)
    heights = np.ceil(counts / max(counts.max(), 1) * (16 if drawn else 8)).astype(int)
    if not drawn:
        return "".join(" ▁▂▃▄▅▆▇█"[height] for height in heights)
    path = "".join(f"V{16 - height}h5" for height in heights)
    return f'<svg viewBox="0 0 80 16"><path d="M0 16{path}V16"/></svg>'


class _ModuleTree:
    """A Module's type, settings and parts, in the form that its displays need."""

    def __init__(self, module: "Module") -> None:
        self.type, self.path = type(module).__name__, module._lj_path
        self.settings: dict[str, Any] = {}
        #: The sub-modules, Parameters and functions inside the module, with their names.
        self.parts: list[tuple[str, Any]] = []
        for field in module._lj_fields:
            value, unnamed = vars(module)[field], field == module._unnamed_field
            members = _members(value, "" if unnamed else field)
            if unnamed or any(isinstance(x, Parameter) or _is_module(x) for _, x in members):
                self.parts += [
                    (name, _ModuleTree(x) if _is_module(x) else x) for name, x in members
                ]
            elif not field.startswith("_"):
                self.settings[field] = value
        if module._lj_transform is not None:
            self.type = f"{module._lj_transform} {self.type}"

    def call(self) -> str:
        """The settings in brackets, like the arguments of a call to the constructor."""
        shown = (f"{name}={_setting(x)}" for name, x in self.settings.items() if x is not None)
        return f"({markup.shorten(', '.join(shown), 110)})"

    def parameters(self) -> dict[str | None, Parameter]:
        found: dict[str | None, Parameter] = {}
        for _, part in self.parts:
            if isinstance(part, _ModuleTree):
                found |= part.parameters()
            elif isinstance(part, Parameter):
                found[part.name] = part
        return found

    def count(self) -> int:
        return sum(math.prod(x.stored_shape) for x in self.parameters().values())


def _is_module(x: Any) -> bool:
    return hasattr(x, "_lj_fields")


def _members(value: Any, path: str) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    fields.rebuilt(value, path, lambda member, at: found.append((at, member)))
    return found


def _setting(x: Any) -> str:
    if _is_array(x) and x.shape:
        return f"{x.dtype}{x.shape}"
    return str(getattr(x, "__name__", None) or repr(x))


def _leaf(tree: _ModuleTree, name: str, part: Any) -> str:
    """The text for a Parameter or a function among the parts of a module."""
    if not isinstance(part, Parameter):
        return _setting(part)
    here = f"{tree.path}.{name}".strip(".")
    return repr(part) if part.name == here else f"tied to {part.name}"


def module_text(module: "Module", most_lines: int = 40) -> str:
    def lines(tree: _ModuleTree, label: str, indent: str) -> Iterator[str]:
        head = f"{indent}{label}{tree.type}{tree.call()}"
        yield head.removesuffix("()") if tree.parts else head
        for name, part in tree.parts:
            if isinstance(part, _ModuleTree):
                yield from lines(part, f"{name}: ", indent + "  ")
            else:
                yield f"{indent}  {name and f'{name}: '}{_leaf(tree, name, part)}"

    found = [markup.shorten(line, 160) for line in lines(_ModuleTree(module), "", "")]
    if len(found) > most_lines:
        found[most_lines:] = [f"  ... {len(found) - most_lines:,} more lines"]
    return "\n".join(found)


def module_html(module: "Module") -> str:
    """A tree of collapsible layers. In a large model, the inner layers start collapsed."""
    tree = _ModuleTree(module)
    unfold = len(tree.parameters()) <= 24
    left = _MAX_HTML_BYTES - 20_000

    def spent(html: str) -> str:
        nonlocal left
        left -= len(html.encode())
        return html

    def parts(tree: _ModuleTree) -> str:
        shown = []
        for i, (name, part) in enumerate(tree.parts):
            if left < 0:
                shown.append(markup.note(f"… {len(tree.parts) - i:,} more"))
                break
            if not isinstance(part, _ModuleTree):
                leaf = markup.note(markup.text(_leaf(tree, name, part), 200))
                shown.append(spent(f"<div>{markup.text(name)} {leaf}</div>"))
                continue
            head = f"{markup.text(name)} <b>{markup.text(part.type)}</b>{markup.text(part.call())}"
            if not part.parts:
                shown.append(spent(f"<div>{head}</div>"))
                continue
            head = f"{head.removesuffix('()')} {markup.note(f'{part.count():,}')}"
            opening = spent(f"<details{' open' * unfold}><summary>{head}</summary><div>")
            shown.append(opening + parts(part) + spent("</div></details>"))
        return "".join(shown)

    facts = [markup.text(tree.call()[1:-1]), markup.counted(tree.count(), "parameter")]
    return markup.frame(tree.type, facts, f'<div class="lj-tree">{parts(tree)}</div>')
