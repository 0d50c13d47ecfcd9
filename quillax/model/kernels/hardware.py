"""What the devices at hand can do, and how XLA is best set up for them."""

from typing import Any

import jax

from quillax.config import Precision
from quillax.files import cache_folder

COMPILE_CACHE_BYTES = 2**31


def has_bfloat16(device: Any) -> bool:
    if device.platform == "cpu":
        from numpy._core._multiarray_umath import __cpu_features__

        return bool(__cpu_features__.get("AVX512BF16"))
    return device.platform != "gpu" or has_cudnn_attention(device) or not _is_nvidia(device)


def has_cudnn_attention(device: Any) -> bool:
    return _is_nvidia(device) and float(device.compute_capability) >= 8


def _is_nvidia(device: Any) -> bool:
    return device.platform == "gpu" and "cuda" in device.client.platform_version.lower()


def compiler_options(platform: str, precision: Precision) -> dict[str, Any]:
    if platform == "cpu" and precision == "float32":
        # Eigen's float32 products beat YNNPACK's, whose reductions are worth keeping.
        return {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}
    return {}


def keep_compiled_programs() -> None:
    """Turn on JAX's persistent cache, unless the user has set it up."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_compilation_cache_max_size", COMPILE_CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
