"""The driver API returns a tuple: a status, then any value."""

import enum

from tests.doubles.machine import memory_of, note, state

current_context = None


class CUresult(enum.IntEnum):
    CUDA_ERROR_OUT_OF_MEMORY = 2


class CUdevice_attribute:
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = "major"
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = "minor"
    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = "sms"
    CU_DEVICE_ATTRIBUTE_TCC_DRIVER = "tcc"


def cuInit(flags):
    return (0 if state()["gpus"] else 100,)


def cuDriverGetVersion():
    return 0, state()["cuda"]


def cuDeviceGetCount():
    return 0, len(state()["gpus"])


def cuDeviceGet(index):
    return 0, state()["gpus"][index]


def cuDeviceGetName(length, device):
    return 0, (device["name"].encode() + b"\0").ljust(length)


def cuDeviceGetAttribute(attribute, device):
    return 0, ({"tcc": 0} | device)[attribute]


def cuDeviceTotalMem(device):
    return 0, memory_of(device)


def cuDevicePrimaryCtxRetain(device):
    if state()["fault"] == "full card":  # A context takes hundreds of MB.
        return CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
    return 0, device


def cuCtxSetCurrent(context):
    global current_context
    current_context = context
    note("current", context["name"])
    return (0,)
