"""Describe a VAE whose two halves differ, in the one config that a diffusers folder has for both."""

from collections.abc import Mapping

from engine_builder.models.families.family import FolderConfigs
from engine_builder.models.networks.network import Network
from engine_builder.models.networks.vae import VaeDecoder, VaeEncoder


def with_decoder_widths(files: FolderConfigs, networks: Mapping[str, Network]) -> FolderConfigs:
    """Return a folder's configs, with the decoder's widths added to the VAE's if they are not the encoder's."""
    encoder = networks.get("vae_encoder")
    decoder = networks.get("vae_decoder")
    if not isinstance(encoder, VaeEncoder) or not isinstance(decoder, VaeDecoder):
        return files
    if encoder.block_out_channels == decoder.block_out_channels:
        return files
    widths = {
        "block_out_channels": encoder.block_out_channels,
        "decoder_block_out_channels": decoder.block_out_channels,
    }
    return files | {"vae/config.json": files["vae/config.json"] | widths}
