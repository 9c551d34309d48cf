"""A bundle is a diffusers folder with plans in it, which runs with no cache, checkpoint or network."""
