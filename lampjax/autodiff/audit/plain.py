"""A Visitor that reads the plain JAX form of each kernel, whichever form will run."""

from collections.abc import Sequence

from lampjax.core.tracing.jaxprs import Equation
from lampjax.core.tracing.visitor import V, Visitor


class PlainVisitor(Visitor[V]):
    """Enters only the default branch of `lax.platform_dependent`.

    The other branches compute the same, but may call native code, which a Visitor cannot read.
    """

    def visit(self, eqn: Equation, operands: list[V]) -> Sequence[V]:
        if eqn.params.get("branches_platforms"):
            return self.run_inside(eqn, eqn.params["branches"][-1], operands[1:])
        return super().visit(eqn, operands)
