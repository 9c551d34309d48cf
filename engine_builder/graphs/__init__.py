"""Write a network, or a captured block, as an ONNX graph with no weights. Nothing here knows the cache."""
