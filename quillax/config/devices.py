"""The settings of devices and hosts."""

import re
from dataclasses import dataclass

from quillax.config.settings import (
    Count,
    Natural,
    Settings,
    Size,
    setting,
)
from quillax.errors import InputError


@dataclass(frozen=True)
class MeshConfig(Settings):
    """How devices share the work."""

    PREFIX = "mesh."

    data: Size | None = setting(None, "Data-parallel replicas. By default, all devices left over.")
    fsdp: Size = setting(1, "Devices that split the batch, the weights and the optimizer state.")
    context: Size = setting(1, "Devices that split each sequence.")
    tensor: Size = setting(1, "Devices that split the heads, the MLP and the vocabulary.")


@dataclass(frozen=True)
class ClusterConfig(Settings):
    """How this process finds the job's others. Under Slurm's srun it needs none of these."""

    coordinator: str | None = setting(None, "HOST:PORT of process 0.")
    num_processes: Count | None = setting(None, "Processes in the job. 1 ignores Slurm.")
    process_id: Natural | None = setting(None, "This one's number, from 0.")
    detect_cluster: bool = setting(False, "Let JAX look for a TPU pod, Kubernetes or Open MPI.")
    peer_timeout: Count = setting(100, "Seconds of silence after which a peer counts as dead.")

    def validate(self) -> None:
        given = (self.coordinator, self.num_processes, self.process_id)
        is_unset = given == (None, None, None)
        is_single_process = given == (None, 1, None)
        if None in given and not (is_unset or is_single_process):
            raise InputError("Give --coordinator, --num-processes and --process-id together.")
        if self.coordinator is not None and not re.fullmatch(r".+:\d+", self.coordinator):
            raise InputError(f"coordinator cannot be {self.coordinator!r}. Write HOST:PORT.")
        if (self.process_id or 0) >= (self.num_processes or 1):
            raise InputError(f"process-id must be below num-processes ({self.num_processes}).")
