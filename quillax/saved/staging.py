"""Checkpoints in a bucket. Orbax cannot write to S3, so they pass through each host's disk.

There, each shard is a file of its own. Hosts upload the ones they wrote, and download the ones
they need.
"""

import json
import math
import os
import time
from pathlib import Path

import jax
from upath import UPath

SECONDS_TO_WAIT_FOR_UPLOADS = 3600


def upload(local: Path, remote: UPath) -> None:
    """Return once this host's files are in the bucket; on the first host, everyone's."""
    files = [path for path in local.rglob("*") if path.is_file()]
    targets = [f"{remote.path}/{path.relative_to(local)}" for path in files]
    remote.fs.put([str(path) for path in files], targets)
    (remote / f"uploaded-{jax.process_index()}").write_bytes(b"")
    if jax.process_index() != 0:
        return
    deadline = time.monotonic() + SECONDS_TO_WAIT_FOR_UPLOADS
    for process in range(1, jax.process_count()):
        while not (remote / f"uploaded-{process}").exists():
            if time.monotonic() > deadline:
                raise TimeoutError(f"process {process} did not finish its upload")
            time.sleep(0.2)


def download(remote: UPath, local: Path, wanted: dict[str, jax.ShapeDtypeStruct]) -> None:
    """Fetch what this host's devices need of the `wanted` arrays."""
    names = [name.removeprefix(f"{remote.path}/") for name in remote.fs.find(remote.path)]
    if any(".." in name.split("/") or name.startswith("/") for name in names):
        raise ValueError("a file's name leads out of the checkpoint")
    arrays = {os.path.dirname(name) for name in names if name.endswith("/.zarray")}

    def fetch(chosen: list[str]) -> None:
        for name in chosen:
            (local / name).parent.mkdir(parents=True, exist_ok=True)
        if chosen:
            remote.fs.get([f"{remote.path}/{n}" for n in chosen], [str(local / n) for n in chosen])

    chunk_files = [name for name in names if os.path.dirname(name) in arrays and "/." not in name]
    fetch(sorted({*names} - {*chunk_files}))
    chunk_shapes = {
        array: json.loads((local / array / ".zarray").read_bytes())["chunks"] for array in arrays
    }
    fetch(
        [
            f"{array}/{chunk}"
            for array, chunk in map(os.path.split, chunk_files)
            if array in wanted and _is_needed(chunk, chunk_shapes[array], wanted[array])
        ]
    )


def _is_needed(chunk: str, chunk_shape: list[int], array: jax.ShapeDtypeStruct) -> bool:
    """Whether it overlaps a shard on this host. Zarr names it by its grid index, as in 0.3.1."""
    grid_index = [int(index) for index in chunk.split(".")]

    def overlaps(shard: tuple[slice, ...]) -> bool:
        for span, index, size in zip(shard, grid_index, chunk_shape, strict=False):
            start, stop = index * size, (index + 1) * size
            if stop <= (span.start or 0) or start >= (span.stop or math.inf):
                return False
        return True

    shards = array.sharding.addressable_devices_indices_map(array.shape).values()
    return any(overlaps(shard) for shard in shards)
