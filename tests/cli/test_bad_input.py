"""Seeded samples of damage and of odd option values. QUILLAX_MORE_CASES=N multiplies them."""

import copy
import json
import os
import random
import shutil
import subprocess

import pytest

import quillax
from quillax.cli import main, make_parser
from tests.helpers import finish, snapshot, start, toy_flags, write_lines

ODD_JSON = [None, True, -1, 0, 10**15, 1.5, "", "../x(", [], [-1], {}, ...]
ODD_WORDS = ["", "-1", "0", "1e30", "nan", "x(", "\t", "."]


def some(cases, count):
    cases = list(cases)
    count *= int(os.environ.get("QUILLAX_MORE_CASES", 1))
    return random.Random(0).sample(cases, min(count, len(cases)))


def crashes(words):
    try:
        status = main(list(map(str, words)))
    except Exception as error:
        return [f"{error!r:.200}"]
    return [] if status in (0, 2) else [f"status {status}"]


def places(value, path=()):
    """In a long table, the first entry stands for all."""
    keys = value if isinstance(value, dict) else range(len(value))
    for key in list(keys)[: 1 if isinstance(value, list) or len(keys) > 40 else None]:
        yield (*path, key)
        if isinstance(value[key], dict | list):
            yield from places(value[key], (*path, key))


def changed(record, path, value):
    holder = record = copy.deepcopy(record)
    for key in path[:-1]:
        holder = holder[key]
    if value is ...:
        del holder[path[-1]]
    else:
        holder[path[-1]] = value
    return json.dumps(record).encode()


def damage(folder):
    """Each way: a file, what is done to it, and its new content or else None."""
    for file, content in snapshot(folder).items():
        yield from ((file, "whole", new) for new in (None, b"", content[:-9], b"\xff" + content))
        if file.suffix == ".json":
            record = json.loads(content)
            for path in places(record):
                yield from ((file, (path, x), changed(record, path, x)) for x in ODD_JSON)


@pytest.mark.parametrize("kind", ["run", "hf", "prepared"])
def test_a_damaged_folder_is_used_or_refused(kind, tmp_path, trained_run, text_file):
    folder = tmp_path / "folder"
    commands = [["inspect", "tokens", folder, "--text=a"]]
    if kind == "prepared":
        quillax.prepare(folder, quillax.DataConfig(paths=[text_file]))
        commands += [["eval", trained_run[0], "--data", folder]]
        commands += [["train", tmp_path / "new", *toy_flags(folder), "--dry-run"]]
    else:
        commands += [["export", folder, tmp_path / "out"]]
    if kind == "hf":
        quillax.export(trained_run[0], folder)
    if kind == "run":
        shutil.copytree(trained_run[0], folder)
        commands += [["compare", folder], ["inspect", "batch", folder]]
    failures = []
    for file, change, content in some(damage(folder), 25):
        original = file.read_bytes()
        file.unlink() if content is None else file.write_bytes(content)
        before = snapshot(folder)
        failures += [(file.name, change, each[0], x) for each in commands for x in crashes(each)]
        assert snapshot(folder) == before
        file.write_bytes(original)
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
    assert not failures, "\n".join(map(str, failures))


def options_of(words):
    parser = make_parser()
    for word in words:
        parser = parser.subcommands.get(word, parser)
    actions = dict.fromkeys(parser.flags.values())
    return [each.option_strings[0] for each in actions if each.nargs != 0]


@pytest.mark.parametrize(
    "command",
    [
        "train out --data=a.txt --dry-run",
        "sweep out --data=a.txt --grid=train.seed=0 --dry-run",
        "prepare out --data=a.txt",
        "tokenizer train out --data=a.txt --vocab-size=300",
        "generate run --prompt=a --max-tokens=2",
        "eval run --data=a.txt",
        "eval run --task=task.jsonl",
        "embed run --text=a",
        "export run out",
        "inspect next run --text=a",
        "inspect neighbors run --text=a",
        "inspect batch run",
        "fit runs.csv --bootstrap=20",
    ],
)
def test_an_odd_value_is_used_or_refused(command, tmp_path, trained_run, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").symlink_to(trained_run[0])
    (tmp_path / "a.txt").write_text("the cat sat on the mat. " * 20)
    write_lines(tmp_path / "task.jsonl", [{"goal": "a", "sol1": "b", "sol2": "c", "label": 0}])
    sizes = [(10**n, 10**d) for n in (5, 6, 7) for d in (7, 8, 9)]
    rows = (f"{n},{d},{1 + 50 * n**-0.3 + 90 * d**-0.3}\n" for n, d in sizes)
    (tmp_path / "runs.csv").write_text("parameters,tokens,loss\n" + "".join(rows))
    words, failures = command.split(), []
    for option in some((f"{flag}={x}" for flag in options_of(words) for x in ODD_WORDS), 8):
        failures += [(option, each) for each in crashes([*words, option])]
        shutil.rmtree("out", ignore_errors=True)
        (tmp_path / "out").unlink(missing_ok=True)
    assert not failures, "\n".join(map(ascii, failures))


def test_a_pipe_or_a_device_is_never_replaced_by_a_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(quillax.InputError, match="a pipe or a device"):
        quillax.load_tokenizer("bytes").save(pipe)
    assert pipe.is_fifo()


def test_a_closed_pipe_or_a_full_disk_gives_no_traceback():
    command = "inspect", "tokens", "bytes", "--text", "a" * 20_000
    process = start(*command)
    process.stdout.close()
    assert process.stderr.read() == "" and process.wait() == 141

    def fill_the_disk():
        os.dup2(os.open("/dev/full", os.O_WRONLY), 1)

    _, err = finish(start(*command, preexec_fn=fill_the_disk), 1)
    assert err == "quillax: [Errno 28] No space left on device\n"


# Root may write anywhere, unless it gives that up.
PLAIN_USER = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("generate locked/run --prompt=a --max-tokens=2", 0),
        ("eval locked/run --data=locked/a.txt", 0),
        ("export locked/run out", 0),
        ("export locked/run locked/out", 2),
        ("train locked/out --data=locked/a.txt", 2),
        ("prepare locked/out --data=locked/a.txt", 2),
        ("tokenizer train locked/out --data=locked/a.txt --vocab-size=260", 2),
        ("generate locked/run --input=locked/a.jsonl --output=locked/out", 2),
        ("sweep locked/out --data=locked/a.txt --grid=train.seed=0", 2),
    ],
)
def test_a_read_only_folder_can_be_read_and_is_named_if_written(
    command, status, tmp_path, trained_run, text_file
):
    locked = shutil.copytree(trained_run[0], tmp_path / "locked" / "run").parent
    shutil.copy(text_file, locked / "a.txt")
    write_lines(locked / "a.jsonl", [{"prompt": "a"}])
    before = snapshot(locked)
    for path in locked, *locked.rglob("*"):
        path.chmod(0o555)
    if subprocess.run([*PLAIN_USER, "test", "!", "-w", locked]).returncode:
        pytest.skip("This user cannot be kept from writing.")
    _, err = finish(start(*command.split(), cwd=tmp_path, through=PLAIN_USER), status)
    assert not status or ("locked/out" in err and "Permission denied" in err)
    assert "Traceback" not in err and snapshot(locked) == before
