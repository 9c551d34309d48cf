"""Where models are kept: diffusers folders and the Hub."""
