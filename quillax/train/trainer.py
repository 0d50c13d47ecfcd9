"""From settings and a folder to a finished run: check everything, then start the loop."""

import math

import jax

from quillax import sharding
from quillax.config import Config
from quillax.console import log
from quillax.data.batches import Batches
from quillax.data.corpus import open_corpus
from quillax.errors import InputError
from quillax.files import PathLike
from quillax.model import Kernels, Transformer, parameter_count
from quillax.model.kernels import set_up
from quillax.saved.run_folder import Run, RunFolder, TrainResult
from quillax.train import plan, resume
from quillax.train.loop import Loop


class Trainer:
    """Trains `config` in `run_dir`, or carries on with the run that is there."""

    def __init__(self, config: Config, run_dir: PathLike) -> None:
        self.config, self.folder = config, RunFolder(run_dir)

    def fit(self, stop_after: int | None = None) -> TrainResult:
        """Train to the end, or to step `stop_after` with the schedule unchanged."""
        if stop_after is not None and stop_after < 1:
            raise InputError(f"stop-after is {stop_after}, but steps are counted from 1.")
        set_up()
        earlier = self.folder.existing_run()
        config = resume.continued(self.config, earlier) if earlier else self.config
        mesh_shape = sharding.mesh_shape(config.mesh, config.model, jax.device_count())
        kernels = Kernels.tuned(
            config.model, sharding.make_mesh(mesh_shape), config.train.precision
        )
        config = config.resolved().updated({"train": {"precision": kernels.precision}})

        # The run's own copy of the tokenizer spares a download.
        same = earlier and earlier.config.data.tokenizer == config.data.tokenizer
        corpus = open_corpus(config.data, earlier.tokenizer if earlier and same else None)
        if earlier:
            resume.check_same_data(corpus, earlier)
            if result := self.folder.result():
                log.info(f"{self.folder.path} has already finished.")
                return result

        batches = Batches(corpus, config)
        model = Transformer.sized(config.model, corpus.tokenizer.vocab_size, kernels)
        steps = earlier.steps if earlier else plan.count_steps(config, model, batches)
        copies = mesh_shape[0] * mesh_shape[1]
        split = plan.BatchSplit.choose(config, copies, max(1, 4096 // config.model.context))
        run = Run(config, steps, corpus.tokenizer, corpus.fingerprint)

        with self.folder.locked():
            if not earlier:
                if self.folder.existing_run():
                    raise InputError(f"Another job has just started a run in {self.folder.path}.")
                self.folder.write(run)
            devices = f"{math.prod(mesh_shape)} x {jax.devices()[0].device_kind}"
            log.info(
                f"{parameter_count(model):,} parameters; {steps:,} steps of {batches.size} x "
                f"{batches.context} tokens; {devices}"
            )
            for source, epochs in zip(corpus.sources, batches.epochs(steps), strict=True):
                log.info(f"{source.name}: {len(source.tokens):,} tokens, {epochs:.3g} epochs")
            log.info(f"Kernels: {kernels.describe(config.model.head_size)}")
            return Loop(run, self.folder, model, batches, split).train(
                min(steps, stop_after or steps)
            )
