"""What the devices at hand can do, and how XLA is best set up for them."""

import ctypes
import functools
import glob
import importlib.util
import os
from dataclasses import dataclass
from platform import libc_ver
from typing import Any

import jax

from quillax.config import Precision
from quillax.errors import InputError, suggest
from quillax.files import cache_folder

# Part of JAX's name for it, platform, GiB of memory, and the maker's dense bfloat16 TFLOP/s.
_KNOWN = {
    "a100": ("A100", "gpu", 80, 312),
    "h100-pcie": ("H100 PCIe", "gpu", 80, 756),
    "h100": ("H100", "gpu", 80, 989),
    "h200": ("H200", "gpu", 140, 989),
    "tpu-v4": ("TPU v4", "tpu", 32, 275),
    "tpu-v5e": ("TPU v5 lite", "tpu", 16, 197),
    "tpu-v5p": ("TPU v5", "tpu", 95, 459),
    "tpu-v6e": ("TPU v6 lite", "tpu", 32, 918),
}

COMPILE_CACHE_BYTES = 2**31
PROGRAMS_KEPT = 16
"""Of each kind, in memory, so that the runs of a sweep are traced once for each shape."""
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.


@dataclass(frozen=True)
class Device:
    """One device: its memory in bytes, and its dense bfloat16 FLOP/s if that is known."""

    name: str
    platform: str
    memory: int
    peak_flops: float | None = None
    has_bfloat16: bool = True
    has_cudnn: bool = False

    @property
    def precision(self) -> Precision:
        return "bfloat16" if self.has_bfloat16 else "float32"

    def micro_batch_tokens(self, width: int) -> int:
        """A larger micro-batch would take more memory and run no faster."""
        if self.platform != "cpu":
            return 2**17
        # Small ones stay in the cache, but each also passes over all of a wide model's gradients.
        return 2048 if width > 512 else min(4096, 2**18 // width)

    @property
    def most_rows(self) -> int:
        """Decoding more sequences at once would be no faster for each."""
        return 32 if self.platform == "cpu" else 128

    @classmethod
    def named(cls, name: str) -> "Device":
        if name.lower() not in _KNOWN:
            raise InputError(f"Unknown device {name}. {suggest(name.lower(), _KNOWN)}")
        _, platform, gibibytes, teraflops = _KNOWN[name.lower()]
        # By default JAX takes three quarters of a GPU's memory.
        memory = int(gibibytes * 2**30 * (0.75 if platform == "gpu" else 1))
        return cls(name, platform, memory, teraflops * 1e12, has_cudnn=platform == "gpu")

    @classmethod
    def at_hand(cls) -> "Device":
        device = jax.local_devices()[0]
        if device.platform == "cpu":
            from numpy._core._multiarray_umath import __cpu_features__

            memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
            has_bfloat16 = bool(__cpu_features__.get("AVX512BF16"))
            return cls("cpu", "cpu", memory // jax.local_device_count(), None, has_bfloat16)
        kind = device.device_kind
        peaks = (teraflops * 1e12 for known, *_, teraflops in _KNOWN.values() if known in kind)
        is_nvidia = "cuda" in device.client.platform_version.lower()
        is_ampere = is_nvidia and float(device.compute_capability) >= 8
        memory = (device.memory_stats() or {}).get("bytes_limit", 2**34)
        return cls(
            kind, device.platform, memory, next(peaks, None), is_ampere or not is_nvidia, is_ampere
        )


def compiler_options(
    platform: str, *, tiny: bool, once: bool, decodes: bool, deterministic: bool
) -> dict[str, Any]:
    if platform == "gpu":
        # Collectives overlap with compute, and a whole loop of decoding is one CUDA graph.
        graphs = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE"
        return {
            "xla_gpu_enable_latency_hiding_scheduler": True,
            **({"xla_gpu_enable_command_buffer": graphs} if decodes else {}),
            **({"xla_gpu_exclude_nondeterministic_ops": True} if deterministic else {}),
        }
    if platform != "cpu":
        return {}
    # Higher levels take up to five times as long to compile, and run no faster.
    options: dict[str, Any] = {"xla_backend_optimization_level": 0 if once else 1}
    if tiny:
        # Ready-made elementwise kernels halve the compile time. Larger models run a tenth
        # slower with them, and they fail on the layouts that collectives leave.
        kinds = (f"LIBRARY_FUSION_TYPE_{kind}" for kind in ("INDIVIDUAL_DOT", "REDUCE", "ELTWISE"))
        options["xla_cpu_experimental_ynn_fusion_type"] = ",".join(kinds)
        options["xla_cpu_opt_preset"] = "CPU_OPT_PRESET_FAST_COMPILE"
    return options


@functools.cache
def set_up() -> None:
    """Process-wide settings. They work best before JAX first looks at its devices."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_compilation_cache_max_size", COMPILE_CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
    on_cpu = jax.config.values["jax_platforms"] == "cpu" or not has_accelerator_plugin()
    if on_cpu and (libc := _glibc()):
        # XLA allocates a step's workspace on every call. glibc would map it afresh each time,
        # and the page faults cost a third of the step. Only the main thread's heap can keep so
        # large a block, so programs run on the calling thread.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def release_free_memory() -> None:
    """The heap keeps all that compiling took, until it is asked for it back."""
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if libc_ver()[0] == "glibc" else None


def refuse_idle_gpu() -> None:
    """JAX falls back to the CPU, with a warning that is easy to miss."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if jax.config.values["jax_platforms"] or is_hidden or jax.default_backend() != "cpu":
        return
    if glob.glob("/dev/nvidia[0-9]*"):
        raise InputError(
            "This machine has an NVIDIA GPU, but JAX cannot use it. In the Quillax checkout, run: "
            "pip install '.[cuda]'\nTo train on the CPU, set JAX_PLATFORMS=cpu."
        )


def has_accelerator_plugin() -> bool:
    return any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
