"""Runnable programs: `python -m lampjax.examples.digits`, `python -m lampjax.examples.text`."""
