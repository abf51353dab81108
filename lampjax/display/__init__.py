"""Drawing for notebooks: HTML and SVG, with no JavaScript."""
