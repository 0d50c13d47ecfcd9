import json

import numpy as np

import quillax
from tests.helpers import (
    finish,
    fit,
    losses,
    saved_steps,
    start,
    start_hosts,
    toy_flags,
    wait_until,
)


def test_a_run_lives_in_a_bucket_and_moves_between_meshes(tmp_path, bucket, text_file, capsys):
    settings = {"train": {"save_every": 5, "keep": 2}}
    flags = "train", bucket, *toy_flags(text_file, **settings), "--mesh.fsdp=2"
    for stop in 5, 10:
        for host in start_hosts(2, *flags, f"--stop-after={stop}"):
            finish(host)
    newest = json.loads((bucket / "checkpoints" / "10.json").read_text())["folder"]
    (bucket / "checkpoints" / newest / "params.head" / "0.1").unlink()

    result = fit(bucket, text_file, **settings)
    assert "damaged checkpoint of step 10" in capsys.readouterr().err
    fit(tmp_path, text_file)
    np.testing.assert_allclose(losses(bucket), losses(tmp_path), rtol=1e-5)
    assert saved_steps(bucket) == [15, 20]
    assert len({name.split("/")[3] for name in bucket.fs.find((bucket / "checkpoints").path)}) == 4
    sample = quillax.load(bucket, "float32").generate("\n", temperature=0.8, seed=0)
    assert sample[0].text == result.sample


def test_the_newest_job_takes_over(bucket, text_file):
    flags = "train", bucket, *toy_flags(text_file, train={"steps": 10**6, "save_every": 100})
    older = start(*flags)
    wait_until(lambda: saved_steps(bucket), older)
    newer = start(*flags)
    try:
        assert "A newer job has taken over" in finish(older, 1)[1]
        left = saved_steps(bucket)[-1]
        wait_until(lambda: saved_steps(bucket)[-1] > left, newer)
    finally:
        newer.terminate()
    finish(newer, 143)
    assert [step for step, _ in losses(bucket)] == list(range(1, saved_steps(bucket)[-1] + 1))
