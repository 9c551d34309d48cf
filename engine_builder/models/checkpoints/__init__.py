"""Read models from where they are kept: diffusers folders, single files and the Hub."""
