"""Apply what a spec adds to a model: LoRAs, textual inversions, other components and plugins."""
