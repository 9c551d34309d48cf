"""Describe a plan: the GPU and the TensorRT that it is for, and the calls that it takes."""
