"""Runtimes that execute a model: torch and ONNX Runtime."""
