"""Named tensors, wherever they lie. Nothing here knows what they are for."""
