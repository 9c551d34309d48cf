"""A transformer family's networks as ComfyUI has them."""

from collections.abc import Mapping
from typing import Any

import torch

from engine_builder.core.errors import InputError
from engine_builder.families.stable_diffusion import hosting as stable_diffusion
from engine_builder.networks.joint import Joint
from engine_builder.networks.network import Network

_NOT_TAKEN = {"ref_latents": "reference images", "attention_mask": "an attention mask", "control": "a ControlNet"}


class Hosting:
    PRECISION = "bf16"
    encoded = staticmethod(stable_diffusion.encoded)

    def __init__(self, published: Joint, class_name: str) -> None:
        self._published = published
        self._class_name = class_name
        self._is_flux = class_name == "Flux"
        self.CELL = published.CELL
        self.METHOD = "_forward" if self._is_flux else "forward"
        extras = ("guidance", "ref_latents") * self._is_flux
        self.ARGUMENTS = ("x", "timestep", "context", "y", *extras, "control", "transformer_options")

    def denoiser_config(self, module: Any, controlled: bool) -> dict[str, Any] | None:
        """What the tensors do not tell. None for a denoiser of another family."""
        if type(module).__name__ != self._class_name:
            return None
        if not self._is_flux:
            return {}
        params = module.params
        published = self._published.config()
        axes = len(published["axes_dims_rope"])
        plain = (params.theta, len(params.axes_dim), list(params.txt_ids_dims), params.patch_size)
        if plain != (published.get("rope_theta", 10000), axes, [3] * (axes > 3), 16 // self.CELL) or params.yak_mlp:
            return None
        return {"axes_dims_rope": list(params.axes_dim)}

    def autoencoder_config(self, module: Any) -> dict[str, Any] | None:
        is_patched = getattr(module, "bn", None) is not None
        kind = "AutoencoderKL" if is_patched else "AutoencodingEngine"
        halves = [type(getattr(module, name, None)).__name__ for name in ("encoder", "decoder")]
        if (type(module).__name__, *halves) != (kind, "Encoder", "Decoder") or is_patched != (self.CELL == 16):
            return None
        return {"norm_num_groups": module.decoder.norm_out.num_groups}

    def refusals(self, control: Any) -> list[str]:
        return ["a ControlNet"]

    def idle_inputs(self, network: Network, axes: Mapping[str, int], device: torch.device) -> dict[str, torch.Tensor]:
        """The conditions that this network takes beside its prompt, as zeros."""
        return {each.name: torch.zeros(each.shape(axes), device=device) for each in network.inputs("fp32")[3:]}

    def denoiser_inputs(self, given: Mapping[str, Any], idle: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        for name, thing in _NOT_TAKEN.items():
            if given.get(name) is not None:
                raise InputError(f"it has {thing}")
        if given["transformer_options"].get("rope_options"):
            raise InputError("it has scaled positions")
        x = given["x"]
        side = 16 // self.CELL
        if x.shape[2] % side or x.shape[3] % side:  # as ComfyUI fills a last patch
            x = torch.nn.functional.pad(x, (0, x.shape[3] % side, 0, x.shape[2] % side), "circular")
        timestep = given["timestep"].float() * (1000 if self._is_flux else 1)
        inputs = {"sample": x, "timestep": timestep, "encoder_hidden_states": given["context"]}
        if (zeros := idle.get("pooled_projections")) is not None:
            inputs["pooled_projections"] = zeros if given.get("y") is None else given["y"][:, : zeros.shape[1]]
        if "guidance" in idle:
            if given.get("guidance") is None:
                raise InputError("its guidance is disabled")
            inputs["guidance"] = given["guidance"]
        return inputs
