"""Trained models: the network, its checkpoint files, their migrations and the shipped weights."""
