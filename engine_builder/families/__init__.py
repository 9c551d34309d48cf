"""One folder for each family of models: its parts, how to recognize it, its key names and its pipeline."""
