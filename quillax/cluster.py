"""Several processes as one job, through `jax.distributed`."""

import functools
import logging
import math
import os
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from quillax.common.console import log
from quillax.config import ClusterConfig
from quillax.errors import InputError, QuillaxError


def join(config: ClusterConfig) -> None:
    """Connect to the job's other processes, if it has any. Afterwards only the first one logs."""
    options = launch_options(config, os.environ)
    if options is not None and not jax.distributed.is_initialized():
        jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM over.
        options["heartbeat_timeout_seconds"] = config.peer_timeout
        options["shutdown_timeout_seconds"] = config.peer_timeout
        try:
            jax.distributed.initialize(**options)
        except (ValueError, RuntimeError) as error:
            raise InputError(f"Could not join the cluster: {error}") from None
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise InputError("This host is one of a pod. Add --detect-cluster.")
    if not is_first():
        log.setLevel(logging.ERROR)


def launch_options(config: ClusterConfig, environment: Mapping[str, str]) -> dict[str, Any] | None:
    """Arguments for `jax.distributed.initialize`, or None for a job of one process."""
    if config.num_processes == 1:
        return None
    if config.coordinator:
        host = config.coordinator.rpartition(":")[0]
        on_loopback = host in ("localhost", "[::1]") or host.startswith("127.")
        return {
            "coordinator_address": config.coordinator,
            "num_processes": config.num_processes,
            "process_id": config.process_id,
            # The coordinator has no password, so a local job does not listen to the network.
            "coordinator_bind_address": config.coordinator if on_loopback else None,
            "cluster_detection_method": "deactivate",
        }
    if (tasks := int(environment.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        devices = _slurm_devices(environment, tasks)
        return {"cluster_detection_method": "slurm", "local_device_ids": devices}
    return {} if config.detect_cluster else None


def _slurm_devices(environment: Mapping[str, str], tasks: int) -> list[int]:
    """This task's GPUs; none listed means all that it can see. JAX by itself would take one."""
    per_node = math.ceil(tasks / int(environment.get("SLURM_STEP_NUM_NODES", 1)))
    if per_node == 1 or "SLURM_GPUS_PER_TASK" in environment:
        return []
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    gpus_per_task = len(visible.split(",")) // per_node if visible else 1
    first = gpus_per_task * int(environment["SLURM_LOCALID"])
    return list(range(first, first + gpus_per_task))


def leave() -> None:
    """Wait for the others, which would take the first process's exit for a crash."""
    if jax.distributed.is_initialized():
        jax.distributed.shutdown()


def is_first() -> bool:
    return jax.process_index() == 0


def start_all_reduce_max(*values: int) -> Callable[[], list[int]]:
    """Start `all_reduce_max` without blocking. Call the result to wait for the maxima."""
    if jax.process_count() == 1:
        return lambda: list(values)
    row_per_device, column_maxima = _max_program()
    local_row = np.array([values], np.int32)
    shape = jax.device_count(), len(values)
    rows = jax.make_array_from_callback(shape, row_per_device, lambda _: local_row)
    return column_maxima(rows).tolist


def all_reduce_max(*values: int) -> list[int]:
    """The maximum of each value over all processes. Values are signed 32-bit integers."""
    return start_all_reduce_max(*values)()


def all_reduce_min(value: int) -> int:
    """The minimum of a value over all processes."""
    (negated,) = all_reduce_max(-value)
    return -negated


def fail_together[Value](work: Callable[[], Value]) -> Value:
    """Run `work`, which must use no collective, in every process. If any fails, all raise."""
    try:
        result = work()
    except Exception as error:
        all_reduce_max(exit_status(error))
        raise
    if status := all_reduce_max(0)[0]:
        raise failure_elsewhere(status)
    return result


def on_first[Value](work: Callable[[], Value]) -> Value | None:
    """Do something in the first process alone. The others wait, and fail if it does."""
    return fail_together(lambda: work() if is_first() else None)


def exit_status(error: BaseException) -> int:
    return error.exit_status if isinstance(error, QuillaxError) else 1


def failure_elsewhere(status: int) -> QuillaxError:
    kind = InputError if status == InputError.exit_status else QuillaxError
    return kind("Another process of this job failed. Its log has the cause.")


def is_same_everywhere(value: object) -> bool:
    """Whether the value has the same `repr` in every process."""
    digest = zlib.crc32(ascii(value).encode()) >> 1  # To fit a signed 32-bit integer.
    return all_reduce_max(digest)[0] == all_reduce_min(digest)


@functools.cache
def _max_program() -> tuple[NamedSharding, Callable[[jax.Array], jax.Array]]:
    """A sharding that gives each device one row, and a program that reduces over the rows."""
    mesh = Mesh(np.array(jax.devices()), "devices")
    replicated = NamedSharding(mesh, PartitionSpec())
    column_maxima = jax.jit(lambda rows: rows.max(axis=0), out_shardings=replicated)
    return NamedSharding(mesh, PartitionSpec("devices")), column_maxima
