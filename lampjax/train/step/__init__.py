"""One training step, as a pure function: the gradients, a proposed state, and keeping it."""
