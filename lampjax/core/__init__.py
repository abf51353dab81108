"""Storage and wrapping, checks, errors and the tracing context: what every other part stands on."""
