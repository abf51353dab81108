"""Sharding by name: which entries are split over which axes of a mesh."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from lampjax.core.shapes import Shape
from lampjax.core.sharding import checked_mesh, replicated, split_weight
from lampjax.core.tracing.marks import compiling
from lampjax.params.globs import matching


class Sharding:
    """A mesh of devices, with rules for splitting weights over it, as in tensor parallelism.

    Pass it wherever `mesh=` is taken. An entry that no rule matches is copied to every device,
    unless the Trainer has `shard_params=True`. Attention is split by heads over the axes that are
    not `batch` axes.

    Args:
        mesh: The devices, with named axes, as from `jax.make_mesh`.
        rules: A `PartitionSpec` for each pattern of names. An entry, and its optimizer state, is
            split by the first rule that matches it. When the Sharding is used, each rule must match
            some entry, and divide its entries evenly.
        batch: The axis of the mesh, or the axes, that batches are split over. With None, every
            device gets the whole batch.

    Raises:
        ValueError: If `batch` or a rule names an axis that the mesh lacks, or names an axis twice.
        TypeError: If `mesh` is not a `jax.sharding.Mesh`, or a rule is not a `PartitionSpec`.

    Examples:
        >>> mesh = jax.make_mesh((1, 1), ("data", "model"), devices=jax.devices()[:1])
        >>> sharding = lj.Sharding(mesh, {"*.weight": jax.P(None, "model")})
        >>> params = nn.MLP([4, 8]).init(jax.random.key(0), mesh=sharding)
        >>> tuple(params["layers.0.weight"].value.sharding.spec)
        (None, 'model')
    """

    def __init__(
        self,
        mesh: Mesh,
        rules: Mapping[str, PartitionSpec],
        batch: str | Sequence[str] | None = "data",
    ) -> None:
        self.mesh = checked_mesh(mesh)
        if not isinstance(rules, Mapping):
            raise TypeError(f"rules is a dict from patterns to PartitionSpecs, but got {rules!r}.")
        self.rules, self.batch = dict(rules), _axes(batch)
        self._check_axes("batch", self.batch)
        for glob, spec in self.rules.items():
            if not isinstance(spec, PartitionSpec):
                raise TypeError(
                    f'the rule for {glob!r} must be such as jax.P(None, "model"), but is {spec!r}.'
                )
            self._check_axes(f"the rule for {glob!r}", [a for part in spec for a in _axes(part)])

    def _check_axes(self, what: str, axes: Sequence[str]) -> None:
        if not set(axes) <= set(self.mesh.axis_names) or len(set(axes)) < len(axes):
            raise ValueError(
                f"{what} names {list(axes)}, but must name distinct axes of the mesh, which has "
                f"{list(self.mesh.axis_names)}."
            )

    def matched(self, shapes: Mapping[str, Shape]) -> dict[str, NamedSharding]:
        """Applies the rules to a model's entries. Only lampjax itself calls this.

        Args:
            shapes: The shape of each entry, by name.

        Returns:
            The sharding of each entry that a rule matches.

        Raises:
            KeyError: If a rule matches no entry.
            ValueError: If a rule does not divide an entry evenly.
        """
        found: dict[str, NamedSharding] = {}
        for glob, spec in self.rules.items():
            for name in sorted(matching([glob], shapes) - found.keys()):
                if not divides(self.mesh, spec, shapes[name]):
                    raise ValueError(
                        f"the rule {glob!r}: {spec} does not divide {name}, of shape "
                        f"{shapes[name]}, over the mesh {dict(self.mesh.shape)}."
                    )
                found[name] = NamedSharding(self.mesh, spec)
        return found

    def __repr__(self) -> str:
        return f"Sharding({dict(self.mesh.shape)}, {self.rules}, batch={self.batch})"


MeshLike: TypeAlias = Mesh | Sharding


def mesh_in(given: MeshLike) -> Mesh:
    """The mesh of a `mesh=` argument, which is a Mesh or a Sharding."""
    return given.mesh if isinstance(given, Sharding) else checked_mesh(given)


def mesh_under(tree: object) -> Mesh | None:
    """The mesh that the arrays of `tree` are on, or None if they are on none."""
    shardings = (getattr(x, "sharding", None) for x in jax.tree.leaves(tree))
    meshes = (getattr(sharding, "mesh", None) for sharding in shardings)
    return next((mesh for mesh in meshes if isinstance(mesh, Mesh)), None)


def in_place_of_ambient(given: MeshLike | None) -> contextlib.AbstractContextManager[object]:
    """A `with` block that replaces the mesh set by `jax.set_mesh` with `given`, using Auto axes.

    The block does nothing if `given` is None, if no mesh is set, or while a function is being
    compiled.
    """
    if given is None or jax.sharding.get_abstract_mesh().empty or compiling():
        return contextlib.nullcontext()
    return jax.set_mesh(mesh_in(given))


def _axes(part: str | Sequence[str] | None) -> tuple[str, ...]:
    return tuple(part) if isinstance(part, tuple | list) else () if part is None else (str(part),)


def divides(mesh: Mesh, spec: PartitionSpec, shape: Shape) -> bool:
    """Whether `mesh` has the axes of `spec`, and they split `shape` into equal parts."""
    return len(spec) <= len(shape) and all(
        set(axes) <= set(mesh.axis_names) and n % math.prod(mesh.shape[a] for a in axes) == 0
        for axes, n in zip(map(_axes, spec), shape, strict=False)
    )


def new_layouts(mesh: MeshLike | None, shapes: Mapping[str, Shape]) -> dict[str, NamedSharding]:
    """The sharding that `init` and `load` give each entry.

    A Sharding applies its rules and replicates the rest. A plain mesh splits every entry that it
    can.
    """
    if isinstance(mesh, Sharding):
        return dict.fromkeys(shapes, replicated(mesh.mesh)) | mesh.matched(shapes)
    if mesh is None:
        return {}
    mesh = checked_mesh(mesh)
    return {name: split_weight(mesh, shape) for name, shape in shapes.items()}
