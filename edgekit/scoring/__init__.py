"""Benchmark scores for edges, skeletons, masks and saliency, computed without torch."""
