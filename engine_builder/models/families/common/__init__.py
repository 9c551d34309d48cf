"""The CLIP text encoders and the autoencoders, which Stable Diffusion and the transformer families both have."""
