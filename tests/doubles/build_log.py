"""A plan's inputs and outputs, as the real builder lists them once it has made the plan."""

import re

import tensorrt_rtx_bindings as real

_TENSOR = re.compile(r"Name: (\S+), IOMode: \w+, DataType: \w+, Dimensions: \[([-\d,]*)\](.*)")
_RANGES = re.compile(r"MinShape: \[([\d,]*)\], OptShape: \[([\d,]*)\], MaxShape: \[([\d,]*)\]")


def numbers(text):
    return tuple(int(number) for number in text.split(",") if number)


class Listing(real.ILogger):
    """By name, ``tensors`` has ``dims`` (-1 where dynamic), ``format`` and each profile's ``ranges``."""

    def __init__(self, inner):
        real.ILogger.__init__(self)
        self.inner, self.tensors = inner, {}

    def log(self, severity, message):
        for name, dims, rest in _TENSOR.findall(message):
            rest = rest.replace("Non-vectorized channel-last", "(kHWC)")  # it has no short name in 16 bits
            (layout,) = set(re.findall(r"\(k(\w+)\)", rest))
            ranges = [tuple(map(numbers, shapes)) for shapes in _RANGES.findall(rest)]
            self.tensors[name] = {"dims": numbers(dims), "format": layout, "ranges": ranges}
        self.inner.log(severity, message)
