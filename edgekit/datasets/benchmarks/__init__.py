"""Readers for published benchmark data sets."""
