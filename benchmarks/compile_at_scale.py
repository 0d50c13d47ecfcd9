"""Compile a training step for simulated devices, and compare its memory with the estimate.

Takes the flags of `quillax train`. Nothing is allocated.
"""

import math
import re
import time

import jax

from quillax import Config, sharding
from quillax.batch import Batch, Tokens
from quillax.cli.flags import Parser, add_sections, layers
from quillax.data.corpus import vocabulary_size
from quillax.model import Kernels, Transformer, parameter_count
from quillax.model.kernels.hardware import Device
from quillax.train.loop import step_program
from quillax.train.plan import Plan
from quillax.train.step import StepInputs

parser = Parser(description=__doc__)
parser.add_argument("--preset", default="gpt3-175b")
add_sections(parser)
flags = parser.parse_args()
config = Config.from_preset(flags.preset).updated(*layers(flags))
shape = (config.mesh.data or 1, config.mesh.fsdp, config.mesh.context, config.mesh.tensor)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", math.prod(shape))

mesh, device = sharding.make_mesh(shape), Device.current()
kernels = Kernels.tuned(config.model, mesh, device, config.train.precision)
model = Transformer.sized(config.model, vocabulary_size(config.data), kernels)
plan = Plan.choose(config, model, device)
ids = plan.batch
started = time.perf_counter()
arguments = plan.state, Batch(Tokens(ids), ids), StepInputs.at(config, 1, 10)
compiled = step_program(config, plan).lower(*arguments).compile()
seconds, memory = time.perf_counter() - started, compiled.memory_analysis()

state, temporaries = memory.argument_size_in_bytes, memory.temp_size_in_bytes
shapes = set(re.findall(r"(?:f32|bf16)\[([\d,]+)\]", compiled.as_text()))
largest = max(shapes, key=lambda sizes: math.prod(map(int, sizes.split(","))))
print(
    f"{parameter_count(model):,} parameters on {mesh.size} devices, compiled in {seconds:.1f} s; "
    f"{plan.micro_batches} x {plan.micro_batch_size}, remat {plan.model.remat}\n"
    f"arguments {state / 2**30:.2f} GiB, temporaries {temporaries / 2**30:.2f} GiB, "
    f"estimate {plan.bytes_per_device / (state + temporaries):.2f} x their sum; "
    f"largest array [{largest}]"
)
