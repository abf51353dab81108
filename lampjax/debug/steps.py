"""The result of `wengert`, and its display as text and as a graph."""

import dataclasses
from typing import Any

from lampjax.core.shapes import Shape
from lampjax.display import markup
from lampjax.display.graph import Node, graph_svg

_MOST_DRAWN = 120
_COLOURS = {"input": "#22a06b", "parameter": markup.AMBER, "constant": "#888888"}


@dataclasses.dataclass(frozen=True)
class Step:
    """One step of a Wengert list."""

    #: The step's position in the list.
    id: int
    #: The op's name, or "input", "parameter" or "constant".
    op: str
    #: The ids of the steps that this step reads, in argument order.
    parents: tuple[int, ...]
    shape: Shape
    dtype: Any
    #: How many times later steps read this step's result.
    uses: int = 0
    #: The dotted name of the enclosing layer. Empty outside all layers, and for the root model.
    layer: str = ""
    #: The user's `file:line`.
    source: str = ""
    #: The name of an input or a parameter.
    name: str = ""
    #: How many times the step runs: the product of the lengths of the enclosing scans.
    repeats: int = 1


class WengertList(tuple[Step, ...]):
    """The steps of a computation, in order. In a notebook it draws as a graph."""

    __slots__ = ()

    def __repr__(self) -> str:
        rows = [
            (
                str(step.id),
                _title(step, f"({', '.join(map(str, step.parents))})"),
                f"{step.dtype}{step.shape}",
                str(step.uses),
                step.layer,
            )
            for step in self
        ]
        return markup.text_table(("id", "step", "value", "uses", "layer"), rows)

    def _repr_html_(self) -> str:
        facts = [markup.counted(len(self), "step")]
        if len(self) > _MOST_DRAWN:
            facts.append(markup.note(f"the first {_MOST_DRAWN} are drawn"))
        return markup.frame("Wengert list", facts, graph_svg([*map(_node, self[:_MOST_DRAWN])]))


def _title(step: Step, arguments: str = "") -> str:
    if step.op in _COLOURS:
        return f"{step.op} {step.name}".strip() if arguments else step.name or step.op
    return step.op + arguments + (f" ×{step.repeats}" if step.repeats != 1 else "")


def _node(step: Step) -> Node:
    detail = f"{step.layer}: {step.shape}".removeprefix(": ")
    tooltip = f"step {step.id}: {step.op}, {step.dtype}{step.shape} {step.source}"
    return Node(_title(step), detail, tooltip, _COLOURS.get(step.op, markup.BLUE), step.parents)
