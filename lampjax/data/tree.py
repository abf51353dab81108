"""One tree. Nothing here recurses, so a tree may have any depth."""

from collections.abc import Iterator
from typing import Any

from lampjax.core.types import PyTree
from lampjax.display import markup
from lampjax.display.structures import tree_svg

_MOST_SHOWN = 200


class Tree:
    """An immutable tree: a value, and its children in order.

    A tree may have any depth. To train on trees, batch them with [`Trees`][lj.data.Trees].

    Args:
        value: A number, an array, or a tuple or dict of those, with the same shapes in every node.
            If only the leaves have values, give every other node None.
        *children: The subtrees. A leaf has none.

    Attributes:
        value: The value of this node.
        children: The subtrees, as a tuple.

    Raises:
        TypeError: If a child is not a Tree, or if `value` is one.

    Examples:
        >>> tree = lj.data.Tree(None, lj.data.Tree(5), lj.data.Tree(7))
        >>> tree, [node.value for node in tree.walk()]
        (Tree(None, Tree(5), Tree(7)), [None, 5, 7])
    """

    __slots__ = ("children", "value")
    batched_by = "Trees"
    value: PyTree
    children: tuple["Tree", ...]

    def __init__(self, value: PyTree, *children: "Tree") -> None:
        for child in children:
            if not isinstance(child, Tree):
                raise TypeError(
                    f"a Tree's children are Trees, but one is {type(child).__name__}. Write "
                    "Tree(value, *children) for a list, and Tree(value) for a leaf."
                )
        if isinstance(value, Tree):
            raise TypeError(
                "a Tree's first argument is its value. For none: Tree(None, *children)."
            )
        object.__setattr__(self, "value", value)
        object.__setattr__(self, "children", children)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a Tree is immutable. Build a new one: Tree(value, *tree.children).")

    def walk(self) -> Iterator["Tree"]:
        """Visits every node, each before its children. A forest has its nodes in this order.

        Yields:
            Each node as a Tree, beginning with this one.
        """
        waiting = [self]
        while waiting:
            yield (node := waiting.pop())
            waiting += reversed(node.children)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, ([(node.value, len(node.children)) for node in self.walk()],)

    def __repr__(self) -> str:
        text, open_children = "", []
        for i, node in enumerate(self.walk()):
            if i == _MOST_SHOWN:
                return f"{text}..."
            text += f"Tree({markup.shorten(repr(node.value), 40)}"
            open_children.append(len(node.children))
            while open_children and not open_children[-1]:
                text += ")"
                open_children.pop()
            if open_children:
                text += ", "
                open_children[-1] -= 1
        return text

    def _repr_html_(self) -> str:
        nodes, parents = [self], [-1]
        for i, node in enumerate(nodes):  # Breadth-first, so a large tree shows its top levels.
            shown = node.children[: _MOST_SHOWN - len(nodes)]
            nodes += shown
            parents += [i] * len(shown)
        is_leaf = [not node.children for node in self.walk()]
        facts = [
            markup.counted(len(is_leaf), "node"),
            markup.counted(sum(is_leaf), "leaf", "leaves"),
            markup.note(f"the top {len(nodes)} are drawn") * (len(nodes) < len(is_leaf)),
        ]
        return markup.frame("Tree", facts, tree_svg([node.value for node in nodes], parents))


def _rebuilt(nodes: list[tuple[Any, int]]) -> Tree:
    done: list[Tree] = []
    for value, children in reversed(nodes):
        done.append(Tree(value, *(done.pop() for _ in range(children))))
    return done[0]
