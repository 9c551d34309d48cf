"""Apply everything that a spec adds to a model, in the order in which each depends on the others."""

import os

from msgspec.structs import replace

from engine_builder.core.errors import InputError
from engine_builder.core.events import Reporter
from engine_builder.core.files import Memo
from engine_builder.models.addons.components import with_controlnet, with_ip_adapter, with_text_encoders, with_vae
from engine_builder.models.addons.embeddings import with_embeddings
from engine_builder.models.addons.in_memory import with_components
from engine_builder.models.addons.lora import with_loras
from engine_builder.models.checkpoints.hub import HUB_ID
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.spec import Spec
from engine_builder.weights.weight import Weights

_FILE_SUFFIXES = (".safetensors", ".ckpt", ".pt", ".pth", ".bin")


def with_add_ons(
    checkpoint: Checkpoint, spec: Spec, in_memory: dict[str, Weights], memo: Memo, report: Reporter
) -> Checkpoint:
    """``in_memory`` has the weights of the components that were given in memory. They win over those of any file."""
    _refuse_hub_ids(spec)
    if spec.vae:
        checkpoint = with_vae(checkpoint, str(spec.vae), memo)
    if spec.encoders:
        checkpoint = with_text_encoders(checkpoint, [str(path) for path in spec.encoders], memo)
    # A ControlNet's file may build on a denoiser in memory, and may itself be replaced by a ControlNet in memory.
    checkpoint, remaining = with_components(checkpoint, spec, in_memory)
    for path in spec.controlnets:
        checkpoint = with_controlnet(checkpoint, str(path), memo)
    checkpoint, remaining = with_components(checkpoint, spec, remaining)
    if remaining:
        raise InputError(
            f"Weights were given for {min(remaining)}, and the model has {', '.join(checkpoint.networks)}."
        )
    checkpoint = _without_optional_parts(checkpoint, spec)
    if spec.ip_adapter:
        checkpoint = with_ip_adapter(checkpoint, str(spec.ip_adapter), spec.image_encoder, memo)
    if spec.embeddings:
        checkpoint = with_embeddings(checkpoint, [str(path) for path in spec.embeddings], memo)
    checkpoint = _with_prediction_type(checkpoint, spec.prediction_type, report)
    checkpoint.family.prompt_axis.check_option(spec.tokens)
    for part in spec.parts:
        if part not in checkpoint.networks:
            raise InputError(f"--parts: {spec.model} has no {part}. It has {', '.join(checkpoint.networks)}.")
    if spec.loras:
        checkpoint = with_loras(checkpoint, spec.loras, memo)
    return checkpoint


def _refuse_hub_ids(spec: Spec) -> None:
    """The model may be a Hub id, so people expect the same of its add-ons. Tell them how to get the files."""
    paths_by_option = {
        "--vae": [spec.vae],
        "--text-encoder": spec.encoders,
        "--controlnet": spec.controlnets,
        "--ip-adapter": [spec.ip_adapter],
        "--image-encoder": [spec.image_encoder],
        "--embedding": spec.embeddings,
        "--lora": [lora.path for lora in spec.identity.loras],
    }
    for option, paths in paths_by_option.items():
        for path in map(str, filter(None, paths)):
            owner, _, name = path.partition("/")
            if HUB_ID.fullmatch(path) and not os.path.exists(owner) and not name.endswith(_FILE_SUFFIXES):
                raise InputError(
                    f"{path} does not exist, and {option} takes a file or a folder. If that is a Hub id, "
                    f"download it first with: hf download {path} --local-dir {name}"
                )


def _without_optional_parts(checkpoint: Checkpoint, spec: Spec) -> Checkpoint:
    """Drop each text encoder that the model can run without, if it was not given and the other text encoders were."""
    family = checkpoint.family
    missing_encoders = [part for part in checkpoint.missing_parts if part in family.TOKENIZERS]
    if not all(part in family.OPTIONAL_PARTS for part in missing_encoders):
        return checkpoint
    for part in missing_encoders:
        if part in spec.parts:
            continue
        checkpoint = checkpoint.with_note(
            f"{checkpoint.name} has no {part} ({checkpoint.networks[part].class_name}), so zeros stand in for its "
            "tokens. To use one, give its file with --text-encoder."
        )
        checkpoint = replace(
            checkpoint,
            networks={name: network for name, network in checkpoint.networks.items() if name != part},
            missing_parts=tuple(name for name in checkpoint.missing_parts if name != part),
        )
    return checkpoint


def _with_prediction_type(checkpoint: Checkpoint, wanted: str | None, report: Reporter) -> Checkpoint:
    """Apply ``--prediction-type``. It wins over what the file says, as files are sometimes wrong."""
    scheduler = checkpoint.settings.scheduler
    own = scheduler.get("prediction_type", "epsilon")
    if wanted is None:
        return checkpoint
    if checkpoint.settings.flow:
        raise InputError(f"--prediction-type does not apply to {checkpoint.name}, which is a flow-matching model.")
    if checkpoint.states_prediction and own != wanted:
        report("note", message=f"{checkpoint.name} says that it predicts {own}. {wanted} is used, as you asked.")
    settings = replace(checkpoint.settings, scheduler=scheduler | {"prediction_type": wanted})
    return replace(checkpoint, settings=settings, doubts_prediction=False)
