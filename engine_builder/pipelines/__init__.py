"""Put plans into diffusers pipelines: whole ones through adapters, and block plans through ``accelerate``."""
