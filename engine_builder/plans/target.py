"""Detect this machine's GPUs and TensorRT packages, and choose the target that a spec is built for.

Versions come from package metadata, so that a cache hit loads no TensorRT. GPUs are in CUDA's order, as in torch.
"""

import dataclasses
import functools
import importlib
import importlib.metadata
import platform
from typing import Any

import msgspec

from engine_builder.core.errors import UnsupportedSystemError, install_with, use_precision
from engine_builder.models.options.precision import split_precision
from engine_builder.models.spec import RTX_GPUS, Spec

BACKEND_MODULES = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}
"""This gives the Python module of each backend."""
_PIP_VERSIONS = {"tensorrt": ">=10.14,<11.5", "rtx": ">=1.7,<2"}
_DEFAULT_CUDA = 13
"""The packages whose names give no version of CUDA are for this one."""
_SUPPORTED_VERSIONS = {"tensorrt": ((10, 14), (11, 5)), "rtx": ((1, 7), (2, 0))}
"""This gives each backend's first supported version, and the first version that is too new."""
MIN_DRIVER = {12: 535, 13: 580}
"""This gives the oldest driver that runs each major version of CUDA."""
WITHOUT_FP8 = ("sm75", "sm80", "sm86", "sm87")
WITH_NVFP4 = ("sm120", "sm121")
PORTABLE_GPUS = tuple(capability for capability in RTX_GPUS if capability != "sm75")
"""A portable plan serves these GPUs by default. NVIDIA advises a separate plan for Turing, which would slow it."""


class Target(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A target is the system that a plan can run on. Fields that do not bind a backend's plans are left at None."""

    backend: str
    version: str
    capabilities: tuple[str, ...]
    gpu: str | None = None
    """The model of GPU that the plan was built on and for. It is None for a portable TensorRT-RTX plan."""
    multiprocessors: int | None = None
    driver: str | None = None
    cuda: int | None = None
    os: str | None = None
    cpu: str | None = None

    @property
    def product(self) -> str:
        return "TensorRT-RTX" if self.backend == "rtx" else "TensorRT"

    def serves(self, wanted: "Target") -> bool:
        """Say whether a plan for this target runs on every GPU that ``wanted`` names.

        A plan that was built for one model of GPU serves only a request for that very model.
        """
        if self.gpu and (self.gpu, self.multiprocessors) != (wanted.gpu, wanted.multiprocessors):
            return False
        return set(wanted.capabilities).issubset(self.capabilities)

    def __str__(self) -> str:
        hardware = self.gpu or ",".join(self.capabilities)
        if self.driver:
            hardware += f", driver {self.driver}"
        return f"{self.product} {self.version} for {hardware}"


class Gpu(msgspec.Struct, frozen=True):
    """This describes one CUDA device. Its ``capability`` is written like ``sm89``, and its ``memory`` is in bytes."""

    name: str
    capability: str
    multiprocessors: int
    memory: int
    driver: str
    cuda: int
    """The newest major version of CUDA that the driver supports."""
    tcc: bool = False
    """Whether Windows drives it in TCC mode, which is for computing only, and not in the usual WDDM mode."""


class DetectedGpus(msgspec.Struct, frozen=True):
    """This is the result of looking for GPUs."""

    devices: tuple[Gpu, ...] = ()
    problem: str = ""
    """The reason why no GPU was found, or empty if there is one."""


@functools.cache
def detect_gpus() -> DetectedGpus:
    """Return this machine's GPUs, or the reason why it has none.

    NVML gives the driver's version. CUDA lists the devices, since only it honours ``CUDA_VISIBLE_DEVICES``.
    """
    try:
        import pynvml
    except ImportError:
        return DetectedGpus(problem="none can be seen until you run: pip install nvidia-ml-py")

    try:
        pynvml.nvmlInit()
        try:
            driver = pynvml.nvmlSystemGetDriverVersion()
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        return DetectedGpus(problem=f"no NVIDIA driver answers ({error})")
    try:
        devices = _list_cuda_devices(driver)
    except (ImportError, RuntimeError) as error:
        return DetectedGpus(problem=f"driver {driver} is installed, but CUDA does not start ({error})")
    if not devices:
        return DetectedGpus(problem=f"driver {driver} shows no device")
    return DetectedGpus(devices)


def _list_cuda_devices(driver: str) -> tuple[Gpu, ...]:
    from cuda.bindings import driver as cuda

    def read_attribute(device: Any, name: str) -> int:
        attribute = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(cuda_result(cuda.cuDeviceGetAttribute(attribute, device)))

    cuda_result(cuda.cuInit(0))
    gpus = []
    for index in range(cuda_result(cuda.cuDeviceGetCount())):
        device = cuda_result(cuda.cuDeviceGet(index))
        name_buffer = cuda_result(cuda.cuDeviceGetName(256, device))
        major = read_attribute(device, "COMPUTE_CAPABILITY_MAJOR")
        minor = read_attribute(device, "COMPUTE_CAPABILITY_MINOR")
        gpu = Gpu(
            name=name_buffer.split(b"\0")[0].decode(),
            capability=f"sm{major}{minor}",
            multiprocessors=read_attribute(device, "MULTIPROCESSOR_COUNT"),
            memory=cuda_result(cuda.cuDeviceTotalMem(device)),
            driver=driver,
            cuda=cuda_result(cuda.cuDriverGetVersion()) // 1000,
            tcc=bool(read_attribute(device, "TCC_DRIVER")),
        )
        gpus.append(gpu)
    return tuple(gpus)


def cuda_result(result: tuple[Any, ...]) -> Any:
    """Return the value of a call to CUDA's driver API, or raise ``RuntimeError`` if the call failed.

    Such a call returns a status, and then its value if it has one.
    """
    status = result[0]
    if status != 0:
        raise RuntimeError(getattr(status, "name", status))
    return result[-1]


class Builder(msgspec.Struct, frozen=True):
    """A builder is an installed TensorRT or TensorRT-RTX package."""

    backend: str
    version: str
    cuda: int | None
    """The major version of CUDA that the package is for, if its name says."""

    @property
    def supported(self) -> bool:
        oldest, too_new = _SUPPORTED_VERSIONS[self.backend]
        major_minor = tuple(int(number) for number in self.version.split(".")[:2])
        return oldest <= major_minor < too_new


def install_command(backend: str, reinstall: bool = False, cuda: int | None = None) -> str:
    """Return the pip command that installs a supported version of a backend, for this major version of CUDA.

    On Windows it names TensorRT-RTX's two wheels. The package above them is published only as source, which the
    embedded Python of a portable UI may be unable to build.
    """
    package = BACKEND_MODULES[backend].replace("_", "-")
    cuda = cuda or _DEFAULT_CUDA
    if backend == "rtx" and platform.system() == "Windows":
        packages = [f"{package}-cu{cuda}-libs", f"{package}-cu{cuda}-bindings"]
    elif cuda == _DEFAULT_CUDA:
        packages = [package]
    else:
        packages = [f"{package}-cu{cuda}"]
    option = "--force-reinstall " if reinstall else ""
    requirements = " ".join(f'"{name}{_PIP_VERSIONS[backend]}"' for name in packages)
    return f"pip install {option}{requirements}"


class Obstacle(msgspec.Struct, frozen=True):
    """An obstacle is the reason why an installed builder cannot use a GPU, together with its fix."""

    reason: str
    fix: str

    def __str__(self) -> str:
        return f"{self.reason}. {self.fix}"


def find_obstacle(builder: Builder, gpu: Gpu) -> Obstacle | None:
    """Return what keeps this builder from using this GPU, or None if the driver and its mode both suit it."""
    module = BACKEND_MODULES[builder.backend]
    if builder.cuda and gpu.cuda < builder.cuda:
        reason = (
            f"{module} {builder.version} is built for CUDA {builder.cuda}, "
            f"which needs driver {MIN_DRIVER[builder.cuda]} or later, and {gpu.driver} is installed"
        )
        fix = "Update the driver."
        if gpu.cuda in MIN_DRIVER:
            # The packages for two versions of CUDA have the same files, so all of the first must go.
            package = f"{module}_cu{builder.cuda}"
            fix += (
                f" Or change to {module}_cu{gpu.cuda}: pip uninstall {module} {package} {package}_libs "
                f"{package}_bindings, then {install_command(builder.backend, cuda=gpu.cuda)}"
            )
        return Obstacle(reason, fix)
    if builder.backend == "rtx" and gpu.tcc:
        reason = f"TensorRT-RTX does not support TCC mode, which {gpu.name} is in"
        fix = (
            "Change to WDDM mode: run nvidia-smi -dm 0 as an administrator, and restart. "
            f"Or use TensorRT: {install_command('tensorrt')}"
        )
        return Obstacle(reason, fix)
    return None


def installed_builder(backend: str) -> Builder | None:
    """Return the backend's installed package, without importing it, or None if there is none."""
    module = BACKEND_MODULES[backend]
    cuda_by_distribution = {f"{module}_cu13_bindings": 13, f"{module}_cu12_bindings": 12, module: None}
    for distribution, cuda in cuda_by_distribution.items():
        try:
            version = importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            continue
        return Builder(backend, normalize_version(version), cuda)
    return None


def require_builder(backend: str) -> Builder:
    """Return the backend's installed package, or raise if it is missing or its version is not supported."""
    builder = installed_builder(backend)
    if builder is None or not builder.supported:
        problem = f"{builder.version} is not supported" if builder else "is not installed"
        raise UnsupportedSystemError(f"{BACKEND_MODULES[backend]} {problem}.", install_with(install_command(backend)))
    return builder


def normalize_version(version: str) -> str:
    """Keep the first four parts of a version, without any suffix such as ``+cuda13`` or ``.post1``."""
    public_version = version.split("+")[0]
    return ".".join(public_version.split(".")[:4])


def choose_target(spec: Spec, stored_quantization: str | None = None) -> Target:
    """Choose the backend and the GPUs to build for, from the spec's options and from what this machine has.

    By default, TensorRT-RTX builds for this machine's GPU alone, if it has one. Its plans are portable with
    ``--backend rtx``, ``--gpu`` or a remote. ``stored_quantization`` is for weights that their host has quantized.
    """
    quantization = stored_quantization or split_precision(spec.precision).quantization
    target = _choose_target(spec, quantization)
    if quantization == "int8" and target.backend == "rtx" and "sm75" in target.capabilities:
        raise UnsupportedSystemError("TensorRT-RTX has no INT8 on Turing GPUs (sm75).", use_precision("fp16"))
    return target


def _choose_target(spec: Spec, quantization: str | None) -> Target:
    if spec.gpu:
        return _rtx_target(tuple(spec.gpu))
    needs_gpu = spec.device or spec.backend == "tensorrt"
    gpu = gpu_at(spec.device) if detect_gpus().devices or needs_gpu else None
    if gpu is not None:
        if spec.backend == "tensorrt" or (spec.backend == "auto" and auto_takes_tensorrt(gpu)):
            return tensorrt_target(gpu)
        if gpu.capability not in RTX_GPUS:
            raise UnsupportedSystemError(
                unsupported_gpu_message(gpu), "To build for other machines, name their GPUs: --gpu sm86,sm89"
            )
        if spec.backend == "auto" and not spec.remote:
            return msgspec.structs.replace(
                _rtx_target((gpu.capability,)), gpu=gpu.name, multiprocessors=gpu.multiprocessors
            )
    return _rtx_target(_default_rtx_capabilities(gpu, quantization))


def unusable_quantizations(spec: Spec) -> frozenset[str]:
    """Return the stored formats that some GPU of the spec cannot multiply in."""
    gpus = () if spec.gpu else detect_gpus().devices[spec.device : spec.device + 1]
    capabilities = {*spec.gpu, *(gpu.capability for gpu in gpus)}
    is_unusable = {
        "int8": "sm75" in capabilities and choose_target(spec).backend == "rtx",
        "fp8": not capabilities.isdisjoint(WITHOUT_FP8),
        "nvfp4": not capabilities.issubset(WITH_NVFP4),
    }
    return frozenset(quantization for quantization, unusable in is_unusable.items() if unusable)


def portable_spec(spec: Spec) -> Spec:
    """Return the spec for plans that are to leave this machine, in a bundle or through a remote.

    It differs only if the spec would get TensorRT-RTX plans for this machine's GPU alone.
    """
    target = choose_target(spec)
    if target.backend == "rtx" and target.gpu:
        return dataclasses.replace(spec, backend="rtx")
    return spec


def auto_takes_tensorrt(gpu: Gpu) -> bool:
    """Say whether ``auto`` means TensorRT. Other programs leave old versions of it behind, and those are passed over.

    Where TensorRT-RTX is no alternative, any installed version is taken, so that the error says what is wrong with it.
    """
    builder = installed_builder("tensorrt")
    if builder is None:
        return False
    return gpu.capability not in RTX_GPUS or (builder.supported and find_obstacle(builder, gpu) is None)


def _default_rtx_capabilities(gpu: Gpu | None, quantization: str | None) -> tuple[str, ...]:
    """Return the GPUs that a portable plan is built for when ``--gpu`` names none."""
    if quantization == "nvfp4":
        return WITH_NVFP4
    if quantization == "fp8":
        if gpu is not None and gpu.capability in WITHOUT_FP8:
            return (gpu.capability,)  # Resolving the spec then refuses FP8 for this GPU.
        return tuple(capability for capability in PORTABLE_GPUS if capability not in WITHOUT_FP8)
    if gpu is not None and gpu.capability == "sm75":
        return ("sm75",)
    return PORTABLE_GPUS


def gpu_at(index: int) -> Gpu:
    """Return the GPU with this CUDA index, or raise an error that says what the machine has."""
    gpus = detect_gpus()
    if not gpus.devices:
        raise UnsupportedSystemError(
            f"There is no GPU: {gpus.problem}.", "--backend rtx builds without one; trt-build doctor tells more."
        )
    if index >= len(gpus.devices):
        listing = ", ".join(f"{number} ({gpu.name})" for number, gpu in enumerate(gpus.devices))
        raise UnsupportedSystemError(f"There is no device {index}. This machine has: {listing}.")
    return gpus.devices[index]


def _is_older_than_turing(gpu: Gpu) -> bool:
    return int(gpu.capability.removeprefix("sm")) < 75


def unsupported_gpu_message(gpu: Gpu) -> str:
    """Say why TensorRT-RTX cannot serve this GPU, and whether TensorRT can."""
    if _is_older_than_turing(gpu):
        return f"{gpu.name} ({gpu.capability}) is older than Turing (sm75), the first GPU that TensorRT supports."
    return (
        f"TensorRT-RTX does not serve {gpu.name} ({gpu.capability}). Use --backend tensorrt, after: "
        f"{install_command('tensorrt')}."
    )


def tensorrt_target(gpu: Gpu) -> Target:
    """Return the target of a TensorRT plan that is built here. Such a plan is bound to this GPU and system."""
    if _is_older_than_turing(gpu):
        raise UnsupportedSystemError(unsupported_gpu_message(gpu))
    builder = require_builder("tensorrt")
    return Target(
        backend="tensorrt",
        version=builder.version,
        capabilities=(gpu.capability,),
        gpu=gpu.name,
        multiprocessors=gpu.multiprocessors,
        driver=gpu.driver,
        cuda=builder.cuda,
        os=platform.system().lower(),
        cpu=platform.machine().lower(),
    )


def _rtx_target(capabilities: tuple[str, ...]) -> Target:
    return Target(backend="rtx", version=require_builder("rtx").version, capabilities=capabilities)


def stock_float_type(spec: Spec, target: Target | None = None) -> str:
    """Return the type in which a stock pipeline is loaded, and so in which its plans are built ahead."""
    default = "fp16" if "sm75" in (target or choose_target(spec)).capabilities else "bf16"
    return split_precision(spec.precision).float_type or default
