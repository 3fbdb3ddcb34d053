"""Compiled pixel kernels on NumPy arrays. Import each kernel from its own module."""
