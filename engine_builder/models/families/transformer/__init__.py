"""Transformers that are sampled by flow matching. Each family has a file of its own."""

from engine_builder.models.families.transformer import flux, flux2, sd3

MEMBERS = (*flux.MEMBERS, *sd3.MEMBERS, *flux2.MEMBERS)
