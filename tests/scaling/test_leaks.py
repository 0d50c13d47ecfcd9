import gc
import os
import threading
from unittest import mock

import jax
import pytest

import quillax
from quillax.data.corpus import Corpus
from quillax.scaling import sweep
from tests.helpers import TOY


def test_nothing_leaks_from_cell_to_cell(tmp_path, text_file):
    def count(*arguments, **options):
        row = train(*arguments, **options)
        corpora = sum(type(each) is Corpus for each in gc.get_objects())
        held.append((len(os.listdir("/dev/fd")), len(jax.live_arrays()), corpora))
        threads.append(threading.active_count())
        return row

    train, held, threads = quillax.Sweep._train, [], []
    settings = [TOY, {"data": {"paths": text_file}, "train": {"steps": 2}}]
    gc.collect()
    gc.disable()  # The command collects so rarely that hundreds of cells pass in between.
    try:
        with mock.patch.object(quillax.Sweep, "_train", count):
            quillax.Sweep(tmp_path, settings, {"train.seed": range(6)}).run()
    finally:
        gc.enable()
    assert held[-1] == held[1] and threads[-1] <= threads[1] + 2


@pytest.mark.slow
def test_the_traces_of_many_shapes_do_not_pile_up(tmp_path, text_file):
    def count(*arguments, **options):
        row = train(*arguments, **options)
        gc.collect()
        objects.append(len(gc.get_objects()))
        return row

    train, objects = quillax.Sweep._train, []
    settings = [TOY, {"data": {"paths": text_file}, "train": {"steps": 1}, "model": {"layers": 1}}]
    with (
        mock.patch.object(quillax.Sweep, "_train", count),
        mock.patch.object(sweep, "SHAPES_KEPT", 2),
    ):
        quillax.Sweep(tmp_path, settings, {"model.mlp-ratio": [1, 2, 3]}).run()
    assert objects[2] < objects[1]
