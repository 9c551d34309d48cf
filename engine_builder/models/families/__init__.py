"""Each family of models: its parts, how to recognize it, its key names, and its support for diffusers and ComfyUI."""
