"""Loaded engines in diffusers: pipelines, schedulers and tokenizers, for any family."""
