"""Entries for a CPU."""
