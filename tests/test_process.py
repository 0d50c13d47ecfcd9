"""What each entry point changes in its process. Each case needs a fresh interpreter."""

import json
import os
import platform
import subprocess
import sys

import pytest

from tests.helpers import TOY

# A tuned allocator takes a large block from the heap, where glibc's default is to map it.
PROGRAM = """
import json, sys, jax, numpy, quillax
from quillax.cli import main

run, out, settings = sys.argv[1:]
trainer = quillax.Trainer(quillax.Config().updated(json.loads(settings)), out)
{action}
block = numpy.empty(2**26, numpy.uint8)
heaps = [line.split()[0].split("-") for line in open("/proc/self/maps") if "[heap]" in line]
is_on_heap = any(int(low, 16) <= block.ctypes.data < int(high, 16) for low, high in heaps)
is_synchronous = not jax.config.values["jax_cpu_enable_async_dispatch"]
has_cache = bool(jax.config.values["jax_compilation_cache_dir"])
print(json.dumps([is_on_heap, is_synchronous, has_cache]))
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc is tuned.")
@pytest.mark.parametrize(
    ("action", "is_tuned"),
    [
        ("quillax.load(run).generate('a', max_tokens=2); trainer.fit(tune_process=False)", False),
        ("trainer.fit()", True),
        ("main(['generate', run, '--prompt=a', '--max-tokens=2'])", True),
    ],
)
def test_only_the_command_and_fit_tune_the_process(
    action, is_tuned, trained_run, text_file, tmp_path
):
    settings = TOY | {"data": {"paths": [str(text_file)]}}
    arguments = trained_run[0], tmp_path / "run", json.dumps(settings)
    command = sys.executable, "-c", PROGRAM.format(action=action), *arguments
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}
    output = subprocess.check_output(command, env=environment, text=True)
    assert json.loads(output.splitlines()[-1]) == [is_tuned, is_tuned, True]
