"""The supported architectures. Each states its tensors, its weights by name, and the torch module that computes it."""
