"""An audit reads what a program means, whichever kernels compute that."""

from collections.abc import Sequence

from lampjax.core.tracing.jaxprs import Equation
from lampjax.core.tracing.visitor import V, Visitor


class PlainVisitor(Visitor[V]):
    """Takes the default of each choice among platforms, since it cannot see into a native call."""

    def visit(self, eqn: Equation, operands: list[V]) -> Sequence[V]:
        if eqn.params.get("branches_platforms"):
            return self.run_inside(eqn, eqn.params["branches"][-1], operands[1:])
        return super().visit(eqn, operands)
