"""Process-wide set-up: the compile cache, the allocator, and how JAX dispatches programs."""

import contextlib
import ctypes
import functools
import glob
import importlib.util
import os
from pathlib import Path
from platform import libc_ver

import jax

from quillax.common.files import cache_folder
from quillax.errors import InputError

COMPILE_CACHE_BYTES = 2**31
JIT_CACHE_SIZE = 16
"""Jitted functions of each kind that stay cached, so that a sweep traces each shape once."""

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


@functools.cache
def enable_compile_cache() -> None:
    """Turn on JAX's persistent compilation cache, unless the user has set one up."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = cache_folder() / "compiled"
    _drop_half_written(folder)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", COMPILE_CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)


@functools.cache
def tune_process() -> None:
    """On a CPU, make glibc keep freed memory, and JAX run programs on the calling thread.

    XLA allocates a step's workspace on every call. glibc would map it afresh each time, and the
    page faults cost a third of a training step. Only the main thread's heap can keep so large a
    block, hence the synchronous dispatch, which JAX reads when it first looks at its devices.

    This lasts as long as the process, so only the command line and `Trainer.fit` call it.
    """
    on_cpu = jax.config.values["jax_platforms"] == "cpu" or not has_accelerator_plugin()
    if on_cpu and (libc := _glibc()):
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def _drop_half_written(folder: Path) -> None:
    """Delete entries that a kill or a full disk cut short, since JAX never replaces them.

    JAX writes an entry's `-atime` file last, so a partial entry has none.
    """
    with contextlib.suppress(OSError):  # There may be no cache yet, or a read-only one.
        names = set(os.listdir(folder))
        for name in names:
            if name.endswith("-cache") and name.removesuffix("cache") + "atime" not in names:
                (folder / name).unlink(missing_ok=True)


def release_free_memory() -> None:
    """Return the memory that compiling used to the operating system. glibc would keep it."""
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if libc_ver()[0] == "glibc" else None


def refuse_cpu_fallback() -> None:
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
