"""Plain values, files and child processes, which know nothing of models or TensorRT."""
