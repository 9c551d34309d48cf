"""The double must catch misuse, or the tests that run on it would prove little."""

import pytest
import torch

from engine_builder.models.networks.shapes import shape_at
from tests.doubles import torch_cuda
from tests.runtime.test_tensorrt import inputs

MISUSE = {
    "after its context changed": lambda context, binding: context.set_tensor_address(
        "sample", binding._inputs[-1].data_ptr()
    ),
    "too little memory": lambda context, binding: context.set_device_memory(256, 1),
    "freed or too small": lambda context, binding: binding._inputs.__setitem__(0, torch.empty_like(binding._inputs[0])),
    "default stream": lambda context, binding: context.execute_async_v3(0),
    "has not waited": lambda context, binding: context.execute_async_v3(torch_cuda.Stream().cuda_stream),
    "has no set_binding_shape": lambda context, binding: context.set_binding_shape,
}


@pytest.mark.parametrize("gpu", ["double-tensorrt"], indirect=True)
@pytest.mark.parametrize("message", MISUSE)
def test_misuse_fails(gpu, message):
    with gpu.build(parts="unet").load() as loaded, torch_cuda.device(0):
        for _ in range(2):
            loaded["unet"](**inputs(loaded))
        (binding,) = loaded["unet"]._runner._bindings.values()
        assert not binding._context.inner.set_tensor_address("sample", 128)
        assert not binding._context.inner.set_input_shape("sample", (9, 4, 8, 8))
        assert loaded["unet"]._runner._loaded._logger.take_errors()
        with pytest.raises(AssertionError, match=message):
            MISUSE[message](binding._context.inner, binding)
            loaded["unet"](**inputs(loaded))


@pytest.mark.parametrize("gpu", ["double-rtx"], indirect=True)
@pytest.mark.slow
def test_a_plan_is_as_we_describe_it_by_the_builders_own_log(gpu):
    sizes = {"min_size": None, "max_size": None, "opt_size": "104x72", "static": True}
    with gpu.build(parts="unet,vae_decoder", swappable=True, **sizes).load() as loaded:
        for part in loaded.values():
            engine, axes = part.engine, shape_at(part.engine.profiles[0], "opt")
            ours = {tensor.name: (tensor.shape(axes), "LINEAR") for tensor in (*engine.inputs, *engine.outputs)}
            for weight in engine.weight_inputs:
                packed = weight.channels_last and ("HWC" if weight.shape[1] % 8 else "HWC8")
                ours[weight.name] = (weight.shape, packed or "LINEAR")
            logged = part._runner._loaded.cuda_engine._inner.record["tensors"]
            assert {name: (tensor["dims"], tensor["format"]) for name, tensor in logged.items()} == ours
