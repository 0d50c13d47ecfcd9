"""llama.cpp as a peer: only a build that uses the whole processor, and at its best settings."""

import itertools
import json
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

from measure import run

PROGRAMS = ("llama-bench", "llama-batched-bench", "llama-completion")

# Vector instructions, as /proc/cpuinfo names them and as llama.cpp reports them.
INSTRUCTIONS = {
    "avx": "AVX",
    "avx2": "AVX2",
    "fma": "FMA",
    "f16c": "F16C",
    "avx_vnni": "AVX_VNNI",
    "avx512f": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "avx512_bf16": "AVX512_BF16",
    "amx_int8": "AMX_INT8",
    "asimd": "NEON",
    "asimddp": "DOTPROD",
    "i8mm": "MATMUL_INT8",
    "sve": "SVE",
}

# Flash attention, and the type of the KV cache. Only flash attention reads a quantized one.
ATTENTIONS = [(0, "f16"), (0, "bf16"), (1, "f16"), (1, "bf16"), (1, "q8_0")]


def missing_instructions(cpuinfo, log):
    """The host's vector instructions that llama.cpp's `system_info` line does not list."""
    host = " ".join(re.findall(r"^(?:flags|Features)\s*:(.*)", cpuinfo, re.MULTILINE)).split()
    reported = re.search(r"system_info:.*", log)
    if not (host and reported):
        sys.exit("Cannot tell which vector instructions llama.cpp uses, so it is not timed.")
    built = set(re.findall(r"(\w+) = 1\b", reported[0]))
    if "AVX512_VNNI" in built:  # It does the same work on wider vectors.
        built.add("AVX_VNNI")
    return [name for flag, name in INSTRUCTIONS.items() if flag in host and name not in built]


class LlamaCpp:
    """The programs in one folder, which are taken to be of one build, and a GGUF file."""

    def __init__(self, folder, model, repeats):
        self.folder, self.model, self.repeats = Path(folder), model, repeats
        if absent := [name for name in PROGRAMS if not (self.folder / name).exists()]:
            sys.exit(f"{folder} lacks {' and '.join(absent)}.")
        if missing := missing_instructions(Path("/proc/cpuinfo").read_text(), self._log()):
            sys.exit(
                f"The llama.cpp in {folder} was built without {', '.join(missing)}, which this "
                "processor has, so a ratio against it would mislead. Build it here, with "
                "`cmake -DGGML_NATIVE=ON -DCMAKE_BUILD_TYPE=Release`, and give --llama-cpp."
            )

    def rate(self, sequences, prompt, new, depth=0):
        """Tokens/s, and its settings. Each candidate is tried once, and the best is timed anew."""

        def once(settings):
            common = ["-m", self.model, *settings]
            if sequences > 1:
                return self._batched(common, sequences, prompt, new)
            return self._single(common, prompt, new, depth)

        best = max(candidate_settings(sequences), key=once)
        return statistics.median(once(best) for _ in range(self.repeats)), best

    def _log(self):
        """The benchmark programs do not say how they were built, and this one does."""
        command = [self.folder / "llama-completion", "-m", self.model, "-p", "a", "-n", "1"]
        done = subprocess.run(
            [*command, "-c", "256", "-no-cnv"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        return done.stdout.decode(errors="replace")

    def _single(self, common, prompt, new, depth):
        sizes = ["-p", prompt, "-n", new, "-d", depth, "-r", 2, "-o", "json"]
        (row,) = json.loads(run(self.folder / "llama-bench", *common, *sizes).output)
        return row["avg_ts"]

    def _batched(self, common, sequences, prompt, new):
        """The prompts' time counts, as it does for the other sides. The first round warms up."""
        sizes = ["-npp", prompt, "-ntg", f"4,{new}", "-npl", sequences, "-c", 256 * sequences]
        program = self.folder / "llama-batched-bench"
        output = run(program, *common, *sizes, "--output-format", "jsonl").output
        return sequences * new / json.loads(re.findall(r"\{.*\}", output)[-1])["t"]


def candidate_settings(sequences):
    """The flags of each way to run it that may be the fastest."""
    cores, smt = len(os.sched_getaffinity(0)), Path("/sys/devices/system/cpu/smt/active")
    has_smt = smt.exists() and smt.read_text().strip() == "1"
    threads = {cores, max(1, cores // 2)} if has_smt else {cores}
    # Several sequences can share one KV buffer, or each have its own.
    layouts = [[], ["--kv-unified"]] if sequences > 1 else [[]]
    return [
        ["-t", count, "-fa", flash, "-ctk", cache, "-ctv", cache, *layout]
        for count, (flash, cache), layout in itertools.product(threads, ATTENTIONS, layouts)
    ]
