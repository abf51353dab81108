"""Kernels in C++ for CPUs. The C++ is in `source/`, and the modules here call it.

`build.py` compiles it, and `library.py` loads it. In each other module, `_supports` limits a kernel
to the calls for which it was measured to be faster than XLA.
"""
