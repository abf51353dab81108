"""What every other part of lampjax builds on: the op wrapper, conversions, checks and errors."""
