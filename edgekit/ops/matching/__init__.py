"""Kernels for exact one-to-one pixel matching."""
