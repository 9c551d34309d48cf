"""The names and shapes of the weights in common layers, from which a network lists its own."""

from engine_builder.models.networks.shapes import Shape

Shapes = dict[str, Shape]
"""It maps the name of each weight to its shape."""


def linear(name: str, in_features: int, out_features: int, bias: bool = True) -> Shapes:
    shapes: Shapes = {f"{name}.weight": (out_features, in_features)}
    if bias:
        shapes[f"{name}.bias"] = (out_features,)
    return shapes


def conv(name: str, in_channels: int, out_channels: int, kernel: int = 3) -> Shapes:
    return {f"{name}.weight": (out_channels, in_channels, kernel, kernel), f"{name}.bias": (out_channels,)}


def norm(name: str, width: int) -> Shapes:
    return {f"{name}.weight": (width,), f"{name}.bias": (width,)}


def resnet(name: str, in_channels: int, out_channels: int, time_width: int = 0) -> Shapes:
    """Return the weights of a ``ResnetBlock2D``. ``time_width`` is 0 for one that reads no time embedding."""
    shapes = norm(f"{name}.norm1", in_channels) | conv(f"{name}.conv1", in_channels, out_channels)
    shapes |= norm(f"{name}.norm2", out_channels) | conv(f"{name}.conv2", out_channels, out_channels)
    if time_width:
        shapes |= linear(f"{name}.time_emb_proj", time_width, out_channels)
    if in_channels != out_channels:
        shapes |= conv(f"{name}.conv_shortcut", in_channels, out_channels, kernel=1)
    return shapes


def attention(name: str, width: int, context_width: int, bias: bool) -> Shapes:
    """Return the weights of diffusers' ``Attention``. ``bias`` is for Q, K and V, as the output always has one."""
    shapes = linear(f"{name}.to_q", width, width, bias)
    shapes |= linear(f"{name}.to_out.0", width, width)
    shapes |= linear(f"{name}.to_k", context_width, width, bias)
    shapes |= linear(f"{name}.to_v", context_width, width, bias)
    return shapes
