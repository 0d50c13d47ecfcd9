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
    deadline = time.monotonic() + SECONDS_TO_WAIT_FOR_UPLOADS
    for process in range(1, jax.process_count()) if jax.process_index() == 0 else ():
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

    pieces = [name for name in names if os.path.dirname(name) in arrays and "/." not in name]
    fetch(sorted({*names} - {*pieces}))
    sizes = {
        array: json.loads((local / array / ".zarray").read_bytes())["chunks"] for array in arrays
    }
    fetch(
        [
            f"{array}/{piece}"
            for array, piece in map(os.path.split, pieces)
            if array in wanted and _is_needed(piece, sizes[array], wanted[array])
        ]
    )


def _is_needed(piece: str, sizes: list[int], array: jax.ShapeDtypeStruct) -> bool:
    """Zarr names a piece by its place on each axis, as in 0.3.1."""
    places = [int(place) for place in piece.split(".")]
    return any(
        all(
            (span.start or 0) < (place + 1) * size and place * size < (span.stop or math.inf)
            for span, place, size in zip(index, places, sizes, strict=False)
        )
        for index in array.sharding.addressable_devices_indices_map(array.shape).values()
    )
