"""The builder's side of the doubles. TensorRT-RTX does the building, and what it made is recorded."""

import ctypes
import hashlib
import io
import os
import pickle
import signal
import time
from pathlib import Path

import tensorrt_rtx_bindings as real

from tests.doubles.bindings import Strict
from tests.doubles.build_log import Listing
from tests.doubles.machine import memory_of, note, state


class Forward:
    def __init__(self, inner, **own):
        self.__dict__.update(own, inner=inner)

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __setattr__(self, name, value):
        setattr(self.inner, name, value)


class Network(Forward):
    def get_input(self, index):
        return Strict(self.flavor, "ITensor", self.inner.get_input(index))


class Parser(Forward):
    def __init__(self, network, logger):
        super().__init__(real.OnnxParser(network.inner, logger), record=network.record)

    def load_model_proto(self, model):
        self.record["model"] = model
        return self.inner.load_model_proto(model)

    def load_initializer(self, name, address, size):
        self.record["weights"][name] = ctypes.string_at(address, size)
        return self.inner.load_initializer(name, address, size)


class Timings:
    """A set of lines."""

    def __init__(self, data):
        self.lines = set(data.split())

    def combine(self, other, ignore_mismatch):
        self.lines |= other._inner.lines
        return True

    def serialize(self):
        return memoryview(b" ".join([b"timings", *sorted(self.lines - {b"timings"})]))


class Config(Forward):
    def set_compute_capability(self, capability, index):
        """``CURRENT`` stands alone, and needs a device that the driver lets TensorRT-RTX use."""
        if capability == real.ComputeCapability.CURRENT:
            from cuda.bindings import driver

            device = driver.current_context
            assert device, "no device was made current, so the plan would be for device 0"
            assert self.inner.num_compute_capabilities == 1, "CURRENT cannot be one of several targets"
            if state()["cuda"] < 13000 or device.get("tcc"):
                return False
            self.record["gpu"] = device["name"]
            capability = getattr(real.ComputeCapability, f"SM{device['major']}{device['minor']}")
        return self.inner.set_compute_capability(capability, index)

    def add_optimization_profile(self, profile):
        return self.inner.add_optimization_profile(profile._inner)

    def create_timing_cache(self, data):
        return Strict(self.flavor, "ITimingCache", Timings(data)) if not data or data.startswith(b"timings") else None

    def set_timing_cache(self, cache, ignore_mismatch):
        note("timings", len(cache._inner.lines - {b"timings"}))
        cache._inner.lines.add(os.urandom(8).hex().encode())
        return True


class Tee(real.IStreamWriter):
    def __init__(self, writer):
        real.IStreamWriter.__init__(self)
        self.writer, self.seen = writer, io.BytesIO()

    def write(self, data):
        self.seen.write(data)
        return self.writer.write(data)


class Builder(Forward):
    def __init__(self, flavor, logger):
        listing = Listing(logger)
        super().__init__(real.Builder(listing), flavor=flavor, log=logger.log, listing=listing)

    def create_network(self, flags):
        network = Network(self.inner.create_network(flags), flavor=self.flavor, record={"weights": {}})
        return Strict(self.flavor, "INetworkDefinition", network)

    def create_builder_config(self):
        """The workspace limit defaults to the device's memory."""
        config = Config(self.inner.create_builder_config(), flavor=self.flavor, record={})
        if state()["gpus"]:
            config.set_memory_pool_limit(real.MemoryPoolType.WORKSPACE, memory_of(state()["gpus"][0]))
        return Strict(self.flavor, "IBuilderConfig", config)

    def create_optimization_profile(self):
        return Strict(self.flavor, "IOptimizationProfile", self.inner.create_optimization_profile())

    def build_serialized_network_to_stream(self, network, config, writer):
        network, config, tee = network._inner, config._inner, Tee(writer)
        note("build", config.builder_optimization_level)
        note("workspace", config.get_memory_pool_limit(real.MemoryPoolType.WORKSPACE))
        if self.misbehave(state()["fault"], writer):
            return False
        config.inner.profiling_verbosity = real.ProfilingVerbosity.DETAILED
        if not self.inner.build_serialized_network_to_stream(network.inner, config.inner, tee):
            return False
        record = network.record | config.record | {"flavor": self.flavor, "tensors": self.listing.tensors}
        temporary = Path(state()["recordings"], f"{os.getpid()}.tmp")
        temporary.write_bytes(pickle.dumps(record))
        temporary.replace(temporary.with_name(hashlib.sha256(tee.seen.getvalue()).hexdigest()))
        return True

    def misbehave(self, fault, writer):
        if fault in ("no plan", "hang"):
            writer.write(b"half a plan")
        if fault == "no plan":
            self.log(real.ILogger.ERROR, "Could not find any implementation for node conv_in")
        if fault in ("SIGSEGV", "SIGKILL"):
            self.log(real.ILogger.WARNING, "last words")
            os.kill(os.getpid(), getattr(signal, fault))
        while fault == "hang" and state()["fault"] == "hang":
            time.sleep(0.05)
        return fault == "no plan"
