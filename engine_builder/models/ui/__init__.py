"""Find a model's files by their short names, in the folders of ComfyUI or A1111."""
