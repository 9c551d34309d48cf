"""What a spec adds to a model: LoRAs, another VAE, ControlNets and plugins."""
