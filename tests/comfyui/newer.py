"""A node for the tests, loaded by ComfyUI. For one run, it gives ComfyUI 0.30 the ways of a newer one.

The changes under "today" and "attn_fn" are those that the source of 0.45 shows. The rest could come next.
"""

import contextlib
import functools
import types
from unittest import mock

import torch
from comfy import model_prefetch
from comfy.ldm.minimax import model as h3
from comfy.ldm.modules import attention
from comfy.ldm.wan import model as wan
from comfy.patcher_extension import CallbacksMP


def cleanup_takes_a_block(patches):
    """The module's own functions go on calling the old form."""
    cleanup = model_prefetch.cleanup_prefetched_modules
    old_names = dict(vars(model_prefetch))
    members = {
        name: types.FunctionType(getattr(model_prefetch, name).__code__, old_names)
        for name in ("prefetch_queue_pop", "cleanup_prefetch_queues")
    }
    members["cleanup_prefetched_modules"] = lambda module, comfy_modules: cleanup(comfy_modules)
    patches.enter_context(mock.patch.multiple(model_prefetch, **members))


def memory_compiler(patches, denoiser):
    """It expects a block that works in place to go on doing so, and each call to allocate as the last one did."""
    from engine_builder.pipelines.blocks import loading, trial

    pauses = []

    @contextlib.contextmanager
    def pause_malloc_graph():
        pauses.append(True)
        try:
            yield
        finally:
            pauses.pop()

    def only_while_paused(function):
        def checked(*args):
            assert pauses, "aimdo memory compile error"
            return function(*args)

        return checked

    def check_in_place(block, args, result):
        assert result.data_ptr() == args[0].data_ptr(), "aimdo memory compile error"

    patches.enter_context(mock.patch.object(model_prefetch, "pause_malloc_graph", pause_malloc_graph, create=True))
    for owner, name in ((loading.PlanLoader, "load"), (trial, "_run_and_compare")):
        patches.enter_context(mock.patch.object(owner, name, only_while_paused(getattr(owner, name))))
    for block in denoiser.blocks:
        patches.enter_context(block.register_forward_hook(check_in_place))


class Container:
    """Attention takes the tensor out, so that it can free it early."""

    __slots__ = ("tensor",)

    def __init__(self, tensor):
        self.tensor = tensor

    def take(self):
        tensor, self.tensor = self.tensor, None
        return tensor


def attention_sparse(q, k, v, *args, stride, **kwargs):
    return attention.attention_pytorch(q.take(), k.take()[:, :, ::stride], v.take()[:, :, ::stride], *args, **kwargs)


def chosen_attention(q, k, v, *args, preferred_attention, **kwargs):
    return preferred_attention.function(q, k, v, *args, **kwargs)


def attend_as_the_file_says(self, x, rope_freqs=None, transformer_options=None):
    heads = self.qkv_proj(x).view(1, -1, 3, self.heads, self.head_dim).permute(2, 0, 3, 1, 4)
    options = {"preferred_attention": self.choice, "transformer_options": transformer_options, "skip_reshape": True}
    return self.out_proj(h3.optimized_attention(*map(Container, heads), self.heads, **options)[0])


def today(patches, denoiser):
    cleanup_takes_a_block(patches)
    memory_compiler(patches, denoiser)
    patches.enter_context(mock.patch.object(h3, "optimized_attention", chosen_attention))
    patches.enter_context(mock.patch.object(h3.Attention, "forward", attend_as_the_file_says))
    for layer in [layer for layer in denoiser.modules() if isinstance(layer, h3.Attention)]:
        layer.choice = torch.nn.Module()
        layer.choice.function = functools.partial(attention_sparse, stride=2)


def block_with_attn_fn(self, x, attn_fn, transformer_options=None):
    layer = self.self_attn
    heads = [projection(x).unflatten(-1, (layer.num_heads, -1)) for projection in (layer.q, layer.k, layer.v)]
    return x + layer.o(attn_fn(*heads))


def attn_fn(patches, denoiser):
    """Each call of a block is given a new closure."""

    def give_a_closure(block, args, kwargs):
        def attend(q, k, v):
            return attention.optimized_attention(q.flatten(2), k.flatten(2), v.flatten(2), q.shape[2])

        return (args[0], attend), {"transformer_options": kwargs["transformer_options"]}

    patches.enter_context(mock.patch.object(wan.WanAttentionBlock, "forward", block_with_attn_fn))
    for block in denoiser.blocks:
        patches.enter_context(block.register_forward_pre_hook(give_a_closure, with_kwargs=True))


def new_format(patches, denoiser):
    for layer in denoiser.modules():
        if getattr(layer, "quant_format", None):
            patches.enter_context(mock.patch.object(layer, "quant_format", "convrot_w4a4"))


def renamed_function(patches, denoiser):
    patches.callback(setattr, model_prefetch, "make_prefetch_queue", model_prefetch.make_prefetch_queue)
    del model_prefetch.make_prefetch_queue


def new_parameter(patches, denoiser):
    patches.enter_context(
        mock.patch.object(model_prefetch, "prefetch_queue_pop", lambda queue, device, module, pool: 0)
    )


class NewerComfyUI:
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "change": ("STRING",), "run": ("INT",)}}

    def run(self, model, change, run):
        patches = contextlib.ExitStack()
        make_change = globals()[change.replace(" ", "_")]
        model = model.clone()
        model.add_callback(CallbacksMP.ON_PRE_RUN, lambda patcher: make_change(patches, patcher.model.diffusion_model))
        model.add_callback(CallbacksMP.ON_CLEANUP, lambda patcher: patches.close())
        return (model,)


NODE_CLASS_MAPPINGS = {"NewerComfyUI": NewerComfyUI}
