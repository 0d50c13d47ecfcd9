"""How XLA and the process are best set up for the devices at hand."""

import contextlib
import ctypes
import functools
import glob
import importlib.util
import os
from pathlib import Path
from platform import libc_ver
from typing import Any

import jax

from quillax.errors import InputError
from quillax.files import cache_folder

COMPILE_CACHE_BYTES = 2**31
PROGRAMS_KEPT = 16
"""Of each kind, in memory, so that the runs of a sweep are traced once for each shape."""
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.


def compiler_options(
    platform: str, *, tiny: bool, once: bool, decodes: bool, deterministic: bool
) -> dict[str, Any]:
    if platform == "gpu":
        return _gpu_options(decodes=decodes, deterministic=deterministic)
    if platform != "cpu":
        return {}
    # Higher levels take up to five times as long to compile, and run no faster.
    options: dict[str, Any] = {"xla_backend_optimization_level": 0 if once else 1}
    options["xla_cpu_prefer_vector_width"] = 512  # Or the widest that there is.
    if decodes:
        # Sums then fuse with what they add up, as `matmul.streamed` needs.
        options["xla_disable_hlo_passes"] = "tree_reduction_rewriter"
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    elif tiny:
        # Ready-made elementwise kernels halve the compile time. Larger models run a tenth
        # slower with them, and they fail on the layouts that collectives leave.
        kinds = (f"LIBRARY_FUSION_TYPE_{kind}" for kind in ("INDIVIDUAL_DOT", "REDUCE", "ELTWISE"))
        options["xla_cpu_experimental_ynn_fusion_type"] = ",".join(kinds)
        options["xla_cpu_opt_preset"] = "CPU_OPT_PRESET_FAST_COMPILE"
    return options


def _gpu_options(*, decodes: bool, deterministic: bool) -> dict[str, Any]:
    options: dict[str, Any] = {
        "xla_gpu_enable_latency_hiding_scheduler": True,  # Collectives overlap with compute.
        # Merging matmuls that share an input costs copies of their operands and results.
        "xla_gpu_dot_merger_threshold_mb": 0,
    }
    if decodes:  # A whole loop of decoding is one CUDA graph.
        graphs = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE"
        options["xla_gpu_enable_command_buffer"] = graphs
    else:
        # cuBLAS is as fast on large matmuls, has float8, and saves most of the autotuning.
        options["xla_gpu_enable_triton_gemm"] = False
        # Otherwise XLA skips conversions to bfloat16, and stores float32 in their place.
        options["xla_allow_excess_precision"] = False
    if deterministic:
        options["xla_gpu_exclude_nondeterministic_ops"] = True
    return options


@functools.cache
def set_up() -> None:
    """Process-wide settings. They work best before JAX first looks at its devices."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        _drop_half_written(folder := cache_folder() / "compiled")
        jax.config.update("jax_compilation_cache_dir", str(folder))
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


def _drop_half_written(folder: Path) -> None:
    """JAX never replaces an entry that a kill or a full disk cut short. It has no time stamp."""
    with contextlib.suppress(OSError):  # There may be no cache yet, or a read-only one.
        names = set(os.listdir(folder))
        for name in names:
            if name.endswith("-cache") and name.removesuffix("cache") + "atime" not in names:
                (folder / name).unlink(missing_ok=True)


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
