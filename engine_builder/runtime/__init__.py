"""The loader and its two runtimes. Nothing here imports diffusers or transformers."""
