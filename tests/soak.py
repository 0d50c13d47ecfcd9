"""Kill a run again and again, and check that it ends as if left alone.

`python -m tests.soak TEXT --kills 100` is the long form. The tests run a short one.
"""

import argparse
import collections
import random
import re
import signal
import tempfile
import time
from pathlib import Path

from tests.helpers import assert_same_run, finish, saved_steps, start, toy_flags, wait_until

SAVE_EVERY = 25


def last_logged_step(run):
    path = run / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def unfinished_saves(run):
    folders = (path for path in run.glob("checkpoints/*") if path.is_dir())
    newest = max(saved_steps(run), default=0)
    return {path.name for path in folders if int(path.name.partition(".")[0]) > newest}


def kill_once(run, flags, rng, moment):
    """Returns what kind of kill it turned out to be."""
    newest, leftovers = max(saved_steps(run), default=0), unfinished_saves(run)
    number = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
    logged = run / "metrics.jsonl"
    before = logged.stat().st_ino if logged.exists() else None
    process = start("train", run, *flags)
    if moment == "starting":
        time.sleep(rng.uniform(0, 2.5))
    else:
        # A restart replaces the file of metrics, and then adds to it.
        wait_until(lambda: logged.exists() and logged.stat().st_ino != before, process)
        wait_until(lambda: last_logged_step(run) > newest, process)
        if moment == "saving":
            wait_until(lambda: unfinished_saves(run) - leftovers, process)
        time.sleep(rng.uniform(0, 0.02 if moment == "saving" else 0.2))
    inside = bool(unfinished_saves(run) - leftovers)
    process.send_signal(number)
    _, err = process.communicate(timeout=120)

    stepped = moment != "starting"
    expected = [-signal.SIGKILL] if number == signal.SIGKILL else [143] + [-number] * (not stepped)
    assert process.returncode in expected, err
    assert "damaged" not in err and "Traceback" not in err, err
    if resumed := re.findall(r"Resuming from step (\d+)", err):
        assert resumed == [str(newest)], err
    assert resumed or not (stepped and newest), err
    if number == signal.SIGTERM and stepped:
        assert saved_steps(run)[-1] == last_logged_step(run), err
    elif number == signal.SIGKILL:
        inside = bool(unfinished_saves(run) - leftovers)
    return {
        "kills": 1,
        number.name: 1,
        "after new steps": int(stepped),
        "inside a save": int(inside),
    }


def soak(folder, text, kills, seed):
    settings = {
        "steps": 100 + 50 * kills,
        "save_every": SAVE_EVERY,
        "keep": 2,
        "micro_batch_size": 4,
    }
    flags = toy_flags(text, model={"dropout": 0.1}, train=settings)
    finish(start("train", folder / "alone", *flags))
    rng, counts = random.Random(seed), collections.Counter()
    for kill in range(kills):
        moment = ["stepping", "saving", "starting", "saving", "stepping"][kill % 5]
        counts.update(kill_once(folder / "soaked", flags, rng, moment))
    finish(start("train", folder / "soaked", *flags))
    assert_same_run(folder / "soaked", folder / "alone")
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(dict(soak(Path(scratch), options.text, options.kills, options.seed)))
        print("The run ended with the same bits as one left alone.")
