"""The generation benchmark times only a llama.cpp that was built for the host."""

import importlib
import sys
from pathlib import Path

import pytest

ZEN_3 = "model name\t: AMD EPYC\nflags\t\t: fpu sse2 pni avx f16c fma avx2 bmi2\n"
ZEN_5 = ZEN_3.replace("bmi2", "avx512f avx_vnni avx512_vnni avx512_bf16")
GRAVITON = "Features\t: fp asimd asimddp i8mm\n"
AVX2 = "SSE3", "AVX", "AVX2", "F16C", "FMA"


def log(*names):
    listed = "".join(f"{name} = 1 | " for name in names)
    return f"loading\nsystem_info: n_threads = 1 (n_threads_batch = 1) / 2 | CPU : {listed}\n"


@pytest.fixture
def peer(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("llama_peer")


@pytest.mark.parametrize(
    ("cpuinfo", "printed", "missing"),
    [
        (ZEN_3, log(*AVX2), []),
        (ZEN_3, log("SSE3", "LLAMAFILE"), ["AVX", "AVX2", "FMA", "F16C"]),
        (ZEN_3, log(*AVX2).replace("AVX2 = 1", "AVX2 = 0"), ["AVX2"]),
        (ZEN_5, log(*AVX2), ["AVX_VNNI", "AVX512", "AVX512_VNNI", "AVX512_BF16"]),
        (ZEN_5, log(*AVX2, "AVX512", "AVX512_VNNI", "AVX512_BF16"), []),
        (GRAVITON, log("NEON"), ["DOTPROD", "MATMUL_INT8"]),
    ],
)
def test_a_build_needs_each_vector_instruction_of_the_host(peer, cpuinfo, printed, missing):
    assert peer.missing_instructions(cpuinfo, printed) == missing


@pytest.mark.parametrize(("cpuinfo", "printed"), [(ZEN_3, "no such flag"), ("", log(*AVX2))])
def test_a_build_that_cannot_be_checked_is_refused(peer, cpuinfo, printed):
    with pytest.raises(SystemExit, match="Cannot tell"):
        peer.missing_instructions(cpuinfo, printed)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc/cpuinfo.")
def test_a_plain_build_is_refused_before_it_is_timed(peer, tmp_path):
    for name in peer.PROGRAMS:
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{log('SSE3')}' >&2\n")
        (tmp_path / name).chmod(0o755)
    with pytest.raises(SystemExit, match=r"built without (AVX|NEON).*GGML_NATIVE"):
        peer.LlamaCpp(tmp_path, "model.gguf", repeats=1)


def test_the_fastest_settings_are_the_ones_timed(peer, monkeypatch):
    def rate(_, flags, *sizes):
        return 4 if {"--kv-unified", "q8_0"} <= set(flags) else 1

    monkeypatch.setattr(peer.LlamaCpp, "_batched", rate)
    llama = object.__new__(peer.LlamaCpp)
    llama.model, llama.repeats = "model.gguf", 3
    found, settings = llama.rate(16, 4, 48)
    assert found == 4
    assert settings[2:] == ["-fa", 1, "-ctk", "q8_0", "-ctv", "q8_0", "--kv-unified"]
