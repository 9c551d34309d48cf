"""Rewrite a graph: to clean it, to apply plugins, and to tune it for TensorRT."""
