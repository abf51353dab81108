"""Kernels in C++ for CPUs. The code is in `source/`, and each module here calls one file of it."""
