"""All that is known of the inside of optax: its states, and the programs of its updates."""
