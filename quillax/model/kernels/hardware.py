"""What a device can do."""

import contextlib
import functools
import os
from dataclasses import dataclass
from typing import NamedTuple

import jax

from quillax.config import Precision
from quillax.errors import InputError, suggest


class _Datasheet(NamedTuple):
    kind: str
    """A substring of JAX's `device_kind`."""
    platform: str
    gibibytes: int
    teraflops: int
    """The maker's figure for dense bfloat16."""


# The first match for a `device_kind` wins, so "H100 PCIe" must come before "H100".
_KNOWN = {
    "a100": _Datasheet("A100", "gpu", 80, 312),
    "h100-pcie": _Datasheet("H100 PCIe", "gpu", 80, 756),
    "h100": _Datasheet("H100", "gpu", 80, 989),
    "h200": _Datasheet("H200", "gpu", 140, 989),
    "tpu-v4": _Datasheet("TPU v4", "tpu", 32, 275),
    "tpu-v5e": _Datasheet("TPU v5 lite", "tpu", 16, 197),
    "tpu-v5p": _Datasheet("TPU v5", "tpu", 95, 459),
    "tpu-v6e": _Datasheet("TPU v6 lite", "tpu", 32, 918),
}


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
        """The most tokens in a micro-batch. More would take more memory and run no faster."""
        if self.platform != "cpu":
            return 2**17
        # Small micro-batches keep their activations in the processor's cache. But each one also
        # reads and writes all the gradients, which in a wide model costs more than that saves.
        if width > 512:
            return 2048
        return min(4096, max(512, 2**26 // width**2))  # 4,096 at width 128, and 1,024 at 256.

    @property
    def max_rows(self) -> int:
        """The largest decoding batch. More sequences at once would not raise throughput."""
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
    def current(cls) -> "Device":
        """This process's first device."""
        device = jax.local_devices()[0]
        if device.platform == "cpu":
            memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
            has_bfloat16 = "avx512_bf16" in _cpu_flags()
            return cls("cpu", "cpu", memory // jax.local_device_count(), None, has_bfloat16)
        kind = device.device_kind
        peaks = (known.teraflops * 1e12 for known in _KNOWN.values() if known.kind in kind)
        is_nvidia = "cuda" in device.client.platform_version.lower()
        is_ampere_or_later = is_nvidia and float(device.compute_capability) >= 8
        memory = (device.memory_stats() or {}).get("bytes_limit", 2**34)
        return cls(
            kind,
            device.platform,
            memory,
            peak_flops=next(peaks, None),
            has_bfloat16=is_ampere_or_later or not is_nvidia,
            has_cudnn=is_ampere_or_later,
        )


@functools.cache
def _cpu_flags() -> list[str]:
    """An x86 processor's instruction sets, as Linux lists them. Elsewhere there are none."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:
        for line in lines:
            if line.startswith("flags"):
                return line.partition(":")[2].split()
    return []
