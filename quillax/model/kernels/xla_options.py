"""XLA's compiler options for each platform. Many are experimental, so any may disappear."""

import functools

import jax
import jaxlib.version

from quillax.common.console import log
from quillax.errors import QuillaxError

type Options = dict[str, str | int | bool]

CHECKED_JAXLIB = "0.12.2"
"""This release is known to have every option, so it need not be probed."""

_DETERMINISTIC = "xla_gpu_exclude_nondeterministic_ops"


def compiler_options(
    platform: str, *, tiny: bool, once: bool, decodes: bool, deterministic: bool
) -> Options:
    """The options that suit a program, less any that the installed XLA does not have."""
    if platform == "gpu":
        wanted = _gpu_options(decodes=decodes, deterministic=deterministic)
    elif platform == "cpu":
        wanted = _cpu_options(tiny=tiny, once=once, decodes=decodes)
    else:
        return {}
    if jaxlib.version.__version__ == CHECKED_JAXLIB:
        return wanted
    return {name: value for name, value in wanted.items() if _is_supported(name, value)}


def _cpu_options(*, tiny: bool, once: bool, decodes: bool) -> Options:
    options: Options = {
        # Higher levels take up to five times as long to compile, and run no faster.
        "xla_backend_optimization_level": 0 if once else 1,
        "xla_cpu_prefer_vector_width": 512,  # Or the widest that there is.
    }
    if decodes:
        # Reductions then fuse with their operands, as `matmul.matvec_on_cpu` needs.
        options["xla_disable_hlo_passes"] = "tree_reduction_rewriter"
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    elif tiny:
        # YNNPACK's precompiled elementwise kernels halve the compile time. Larger models run a
        # tenth slower with them, and they fail on the layouts that collectives leave.
        kinds = (f"LIBRARY_FUSION_TYPE_{kind}" for kind in ("INDIVIDUAL_DOT", "REDUCE", "ELTWISE"))
        options["xla_cpu_experimental_ynn_fusion_type"] = ",".join(kinds)
        options["xla_cpu_opt_preset"] = "CPU_OPT_PRESET_FAST_COMPILE"
    return options


def _gpu_options(*, decodes: bool, deterministic: bool) -> Options:
    options: Options = {
        "xla_gpu_enable_latency_hiding_scheduler": True,  # Collectives overlap with compute.
        # Merging matmuls that share an input costs copies of their operands and results.
        "xla_gpu_dot_merger_threshold_mb": 0,
    }
    if decodes:  # A whole loop of decoding is one CUDA graph.
        graphs = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE"
        options["xla_gpu_enable_command_buffer"] = graphs
    else:
        # Every matmul then goes to cuBLASLt, float8 ones too, and no Triton kernel is autotuned.
        options["xla_gpu_enable_triton_gemm"] = False
        # Otherwise XLA skips conversions to bfloat16, and stores float32 in their place.
        options["xla_allow_excess_precision"] = False
    if deterministic:
        options[_DETERMINISTIC] = True
    return options


@functools.cache
def _is_supported(name: str, value: str | int | bool) -> bool:
    """Compiles an empty program, which takes a few milliseconds. XLA has no list to consult."""
    try:
        with jax.log_compiles(False):  # That log is for finding real programs that recompile.
            jax.jit(lambda: None, compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if name not in str(error):
            raise
        problem = f"jaxlib {jaxlib.version.__version__} does not accept {name}={value}"
        if name == _DETERMINISTIC:  # The others are only for speed.
            raise QuillaxError(
                f"{problem}, which train.deterministic needs. Install JAX {CHECKED_JAXLIB}."
            ) from None
        log.warning(f"{problem}. Quillax does without it, and may be slower.")
        return False
    return True
