"""The ComfyUI nodes. All but ``install`` run only inside ComfyUI."""
