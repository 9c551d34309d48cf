"""Read the network of each Stable Diffusion part from its config."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, cast

from engine_builder.models.networks.clip import Clip
from engine_builder.models.networks.network import Network
from engine_builder.models.networks.tiny_vae import vae_from_config
from engine_builder.models.networks.unet import UNet
from engine_builder.models.networks.vae import VaeDecoder, VaeEncoder

PARSERS: dict[str, Callable[[Mapping[str, Any]], Network]] = {
    "text_encoder": functools.partial(Clip.from_config, projection=False),
    "text_encoder_2": functools.partial(Clip.from_config, projection=True),
    "unet": UNet.from_config,
    "vae_decoder": functools.partial(vae_from_config, VaeDecoder),
    "vae_encoder": functools.partial(vae_from_config, VaeEncoder),
}


def unet_of(networks: Mapping[str, Network]) -> UNet:
    return cast(UNet, networks["unet"])
