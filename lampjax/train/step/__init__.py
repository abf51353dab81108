"""One training step as a pure function: take gradients, propose an update, keep it if finite."""
