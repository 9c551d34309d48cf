"""Reading an MP4, and making the same clip with stock diffusers."""

import io
import json
from typing import NamedTuple

import av
import numpy as np
import torch

from tests.support.generating import PROMPT


class Mp4(NamedTuple):
    frames: np.ndarray
    fps: float
    sound: np.ndarray | None
    sample_rate: int
    settings: dict


def read_mp4(data):
    with av.open(io.BytesIO(data)) as file:
        decoded = list(file.decode(*file.streams))
        frames = [each.to_ndarray(format="rgb24") for each in decoded if isinstance(each, av.VideoFrame)]
        sound = [each for each in decoded if isinstance(each, av.AudioFrame)]
        return Mp4(
            np.stack(frames) / 255,
            float(file.streams.video[0].average_rate),
            np.concatenate([each.to_ndarray() for each in sound], 1) if sound else None,
            sound[0].sample_rate if sound else 0,
            json.loads(file.metadata["comment"]),
        )


def stock_clip(pipe, **changes):
    arguments = {"prompt": PROMPT, "width": 96, "height": 64, "num_inference_steps": 3, "num_frames": 9} | changes
    return pipe(**arguments, generator=torch.Generator().manual_seed(5), output_type="np")
