"""One kind of network a file: its tensors, its weights by name, and the torch module that computes it."""
