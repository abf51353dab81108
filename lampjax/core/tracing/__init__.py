"""Traced programs: reading and walking them, marking values in them, and telling them apart."""
