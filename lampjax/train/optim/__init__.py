"""The code that depends on optax's internals: its states, and the programs of its updates."""
