import itertools

import jax
import jaxlib.version
import pytest

import quillax
from quillax.common.console import log
from quillax.model import Kernels
from quillax.model.kernels import xla_options


@pytest.fixture
def later_jaxlib(monkeypatch):
    """A release that has not been checked. The value is the list of warnings that are logged."""
    monkeypatch.setattr(jaxlib.version, "__version__", "99.0")
    warnings = []
    monkeypatch.setattr(log, "warning", warnings.append)
    xla_options._is_supported.cache_clear()
    return warnings


def every_option_set():
    for platform in "cpu", "gpu":
        for tiny, once, decodes in itertools.product([False, True], repeat=3):
            yield xla_options.compiler_options(
                platform, tiny=tiny, once=once, decodes=decodes, deterministic=True
            )


def test_the_installed_xla_has_every_option(later_jaxlib):
    assert all(every_option_set())
    assert later_jaxlib == []


def test_the_checked_release_is_not_probed(monkeypatch):
    monkeypatch.setattr(jaxlib.version, "__version__", xla_options.CHECKED_JAXLIB)
    xla_options._is_supported.cache_clear()
    assert all(every_option_set())
    assert xla_options._is_supported.cache_info().misses == 0


@pytest.mark.parametrize(
    "gone", [{"xla_cpu_no_such_option": True}, {"xla_cpu_opt_preset": "NO_SUCH_VALUE"}]
)
def test_an_option_that_has_gone_is_left_out_with_one_warning(gone, later_jaxlib, monkeypatch):
    kept = {"xla_backend_optimization_level": 1}
    monkeypatch.setattr(xla_options, "_cpu_options", lambda **_: kept | gone)
    for _ in range(2):
        assert Kernels().jit(lambda x: x + 1)(1) == 2
    flags = dict.fromkeys(["tiny", "once", "decodes", "deterministic"], False)
    assert xla_options.compiler_options("cpu", **flags) == kept
    (warning,) = later_jaxlib
    assert next(iter(gone)) in warning


def test_determinism_is_never_given_up_in_silence(later_jaxlib, monkeypatch):
    monkeypatch.setattr(xla_options, "_DETERMINISTIC", "xla_gpu_no_such_option")
    with pytest.raises(quillax.QuillaxError, match=r"train\.deterministic"):
        Kernels(platform="gpu", deterministic=True).jit(jax.numpy.sin)
