"""Take a clip and its sound from what a pipeline returns, and write them as an MP4."""

import io
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch

from engine_builder.core.errors import InputError, NumericsError
from engine_builder.models.options.sizes import Size

_BT709 = {"colorspace": "bt709", "color_primaries": "bt709", "color_trc": "bt709", "color_range": "tv"}


class Clip(NamedTuple):
    frames: list[Any]
    """These are PIL images."""
    fps: float
    sound: Any
    """An array of a row for each channel, from -1 to 1, or None."""
    sample_rate: int

    @property
    def size(self) -> Size:
        return Size(*self.frames[0].size)


def clip_from(outputs: Mapping[str, Any], pipe: Any, fps: float) -> Clip:
    """``outputs`` are those of one call, by their names."""
    frames = _first_of(outputs, "frames", "videos", "video")
    frames = frames[0] if isinstance(frames, list) and isinstance(frames[0], list) else frames
    if not isinstance(frames, list) or not hasattr(frames[0], "save"):
        raise InputError(f"{type(pipe).__name__} does not give the frames of one clip.", "Call it from Python.")
    sound = _first_of(outputs, "audio", "sound")
    if sound is None:
        return Clip(frames, fps, None, 0)
    samples = np.atleast_2d(
        torch.as_tensor(sound[0] if isinstance(sound, list) else sound).float().cpu().squeeze().numpy()
    )
    if not np.isfinite(samples).all():
        raise NumericsError("The model returned NaN or infinity as its sound. Check its files and LoRAs.")
    by_channel = samples if samples.shape[0] <= samples.shape[1] else samples.T
    return Clip(frames, fps, np.ascontiguousarray(by_channel.clip(-1, 1)), _sample_rate(outputs, pipe))


def _first_of(values: Mapping[str, Any], *names: str) -> Any:
    return next((values[name] for name in names if values.get(name) is not None), None)


def _sample_rate(outputs: Mapping[str, Any], pipe: Any) -> int:
    """A vocoder's rate comes first, since it may be higher than that of the VAE before it."""
    configs = [config for each in pipe.components.values() if isinstance(config := getattr(each, "config", None), dict)]
    for name in ("output_sampling_rate", "sampling_rate", "sample_rate"):
        for values in (outputs, *configs):
            if values.get(name):
                return int(values[name])
    raise InputError(f"{type(pipe).__name__} does not say at what rate its sound is sampled.", "Call it from Python.")


def mp4_bytes(clip: Clip, comment: str, lossless: bool) -> bytes:
    """Encode the clip in H.264 and AAC. Browsers play only halved chroma, which needs even sides."""
    import av

    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as container:
        container.metadata["comment"] = comment
        rate = Fraction(clip.fps).limit_denominator(1001)
        codec, options = ("libx264rgb", {"qp": "0"}) if lossless else ("libx264", {"crf": "17"} | _BT709)
        width, height = clip.size
        pixels = "rgb24" if lossless else "yuv444p" if width % 2 or height % 2 else "yuv420p"
        video: Any = container.add_stream(codec, rate, options, width=width, height=height, pix_fmt=pixels)
        if clip.sound is not None:
            layout = "mono" if len(clip.sound) == 1 else "stereo"
            audio = container.add_stream("aac", clip.sample_rate, layout=layout, bit_rate=192_000)
            samples = av.AudioFrame.from_ndarray(clip.sound[:2], "fltp", layout)
            samples.sample_rate, samples.pts = clip.sample_rate, 0
            container.mux([*audio.encode(samples), *audio.encode(None)])
        for image in clip.frames:
            frame = av.VideoFrame.from_image(image)
            container.mux(video.encode(frame if lossless else frame.reformat(format=pixels, dst_colorspace="ITU709")))
        container.mux(video.encode(None))
    return buffer.getvalue()
