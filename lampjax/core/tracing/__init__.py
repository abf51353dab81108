"""Tools for traced programs, which JAX calls jaxprs.

A jaxpr is a list of *equations*. Each applies one primitive to some operands, which are variables
or literals, and together are called *atoms*. The equation of a loop, a branch or a call holds
further programs.

- `jaxprs.py` reads programs and equations in the same way in every supported version of JAX.
- `visitor.py` has the base classes that interpret, analyse and rewrite a program.
- `marks.py` labels values in a program, and collects them afterwards.
- `on_host.py` checks marked indices with NumPy, so that a call need not wait for the device.
- `outline.py` tells whether two programs compute the same thing.
- `lines.py` finds the line of the user's code that made an equation.
"""
