"""What the devices at hand can do, and how XLA is best set up for them."""

import ctypes
import functools
import importlib.util
import sys
from typing import Any, Literal

import jax

from quillax.files import cache_folder

Usage = Literal["heavy", "light", "once"]
"""How much a program will run, and so how much compiling it deserves."""

COMPILE_CACHE_BYTES = 2**31
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.


def has_bfloat16(device: Any) -> bool:
    if device.platform == "cpu":
        from numpy._core._multiarray_umath import __cpu_features__

        return bool(__cpu_features__.get("AVX512BF16"))
    return device.platform != "gpu" or has_cudnn_attention(device) or not _is_nvidia(device)


def has_cudnn_attention(device: Any) -> bool:
    return _is_nvidia(device) and float(device.compute_capability) >= 8


def _is_nvidia(device: Any) -> bool:
    return device.platform == "gpu" and "cuda" in device.client.platform_version.lower()


def compiler_options(platform: str, usage: Usage) -> dict[str, Any]:
    if platform != "cpu":
        return {}
    # Higher levels take up to five times as long to compile, and run no faster.
    options: dict[str, Any] = {"xla_backend_optimization_level": 0 if usage == "once" else 1}
    if usage != "heavy":
        # Ready-made elementwise kernels halve the compile time. Larger models run a tenth slower.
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
    if on_cpu and sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        # XLA allocates a step's workspace on every call. glibc would map it afresh each time,
        # and the page faults cost a third of the step. Only the main thread's heap can keep so
        # large a block, so programs run on the calling thread.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def has_accelerator_plugin() -> bool:
    return any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
