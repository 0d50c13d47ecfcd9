"""From settings and a folder to a finished run: check everything, then start the loop."""

import contextlib
import functools
from dataclasses import dataclass, replace

import jax
import msgspec

from quillax import cluster, sharding
from quillax.config import ClusterConfig, Config
from quillax.console import log
from quillax.data.batches import Batches
from quillax.data.corpus import Corpus
from quillax.data.packed_corpus import open_data
from quillax.data.position import Position
from quillax.errors import InputError, QuillaxError, is_out_of_memory
from quillax.files import PathLike
from quillax.interop.stored import StoredModel
from quillax.model import Kernels, Transformer, parameter_count
from quillax.model.kernels import set_up
from quillax.model.kernels.hardware import Device
from quillax.model.kernels.runtime import refuse_idle_gpu
from quillax.saved.run_folder import History, Run, RunFolder, TrainResult
from quillax.train import resume
from quillax.train.dry_run import Estimate, estimate
from quillax.train.feeder import rows_on
from quillax.train.loop import Loop
from quillax.train.metrics import check_trackers
from quillax.train.origin import Parent, embedding_donor
from quillax.train.plan import Plan, count_steps


@dataclass
class Trainer:
    """Trains `config` in `run_dir`, or carries on with the run that is there.

    A new run can take the weights of `from_model`. With `from_step` it is a branch, which also
    keeps the optimizer's state, the step and the place in the data.
    """

    config: Config
    run_dir: PathLike
    from_model: PathLike | None = None
    from_step: int | None = None
    cluster: ClusterConfig = ClusterConfig()  # noqa: RUF009

    def dry_run(self, device: str | None = None) -> Estimate:
        """What the run would cost on its mesh, which need not be at hand."""
        return estimate(self.config, device)

    def fit(self, stop_after: int | None = None, *, rewind: int | None = None) -> TrainResult:
        """Train to the end, or to step `stop_after` with the schedule unchanged.

        `rewind` first goes back to that kept step, and deletes the later ones. Asked for again,
        as a restarted job would, it does nothing.
        """
        if stop_after is not None and stop_after < 1:
            raise InputError(f"stop-after is {stop_after}, but steps are counted from 1.")
        check_trackers(self.config.train)
        set_up()
        cluster.join(self.cluster)
        refuse_idle_gpu()
        folder = RunFolder(self.run_dir)
        earlier = folder.existing_run()
        run, plan, batches = self._checked(earlier)
        if earlier and rewind is None and (result := folder.result()):
            resume.check_same_past(run.config, earlier, run.steps)
            log.info(f"{folder.path} has already finished.")
            return result
        if rewind is not None and not earlier:
            folder.require_step(rewind)

        with contextlib.ExitStack() as held:
            cluster.vote(0)  # Every host has seen the folder as it was.
            cluster.on_first(functools.partial(_take_over, folder, held, run, earlier, rewind))
            if result := folder.result():
                return result
            _announce(run, plan, batches)
            try:
                return Loop(run, folder, plan, batches).train(
                    min(run.steps, stop_after or run.steps)
                )
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                raise QuillaxError(_memory_advice(run.config, plan)) from error

    def _checked(self, earlier: Run | None) -> tuple[Run, Plan, Batches]:
        """Everything that can refuse the run, before anything is compiled or written."""
        parent = self._parent(earlier)
        config = resume.continued(self.config, earlier) if earlier else self.config
        config = parent.checked(config) if parent else config
        mesh = sharding.make_mesh(sharding.mesh_shape(config, jax.device_count()))
        device = Device.at_hand()
        kernels = Kernels.for_training(config, mesh, device)

        source: Run | StoredModel | None = parent.stored if parent else earlier
        if not source and config.train.embeddings_from:
            source = embedding_donor(config)
        corpus = _open(config, source)
        if config.train.eval_contexts and corpus.packed_length:
            raise InputError("train.eval-contexts is for plain text, not for chats or pairs.")
        length = corpus.packed_length or config.train.sequence_length
        chosen = {
            "precision": config.train.precision or kernels.precision,
            "sequence_length": length,
        }
        config = config.resolved().updated({"train": chosen})
        sharding.mesh_shape(config, jax.device_count())  # The rows' length is only now known.
        model = Transformer.sized(config.model, corpus.tokenizer.vocab_size, kernels)
        if earlier:
            resume.check_same_data(corpus, earlier)
            history = earlier.history
        else:
            history = History(
                count_steps(config, model, [len(source.tokens) for source in corpus.sources]),
                corpus.fingerprint,
                corpus.fingerprints,
                parent.position(config, corpus) if parent else Position(),
                parent.origin if parent else None,
            )
        if history.origin and history.origin.is_branch and history.steps <= history.origin.step:
            raise InputError(
                f"The budget is {history.steps:,} steps, and counts the {history.origin.step:,} "
                "before the branch. Raise it."
            )
        # Hosts must choose alike, so they plan for the smallest among them.
        device = replace(device, memory=-cluster.vote(-(device.memory >> 20))[0] << 20)
        plan = Plan.choose(config, model, device)
        plan.check_memory()
        rows = rows_on(jax.local_devices(), plan, config.train.batch_size)
        batches = Batches(corpus, config, history.position, rows)
        return Run(config, corpus.tokenizer, history), plan, batches

    def _parent(self, earlier: Run | None) -> Parent | None:
        if self.from_model is None:
            if self.from_step is not None:
                raise InputError("--from-step needs --from, the run to branch from.")
            return None
        if not earlier:
            return Parent.at(self.from_model, self.from_step, self.config)
        origin = earlier.history.origin
        if origin is None or self.from_step != (origin.step if origin.is_branch else None):
            was = f"step {origin.step} of {origin.run}" if origin else "nothing"
            raise InputError(f"This folder holds a run that started from {was}. Name a new folder.")
        return None


def _open(config: Config, source: Run | StoredModel | None) -> Corpus:
    # A run's own copy of its tokenizer spares a download.
    names = source and (None, source.config.data.tokenizer, getattr(source, "location", None))
    is_same = names and config.data.tokenizer in names
    corpus = open_data(config, source.tokenizer if source and is_same else None)
    if source:
        resume.check_same_tokenizer(corpus, source.tokenizer)
    return corpus


def _take_over(
    folder: RunFolder, held: contextlib.ExitStack, run: Run, earlier: Run | None, rewind: int | None
) -> None:
    request = f"to step {rewind}, skipping {list(run.config.train.skip_batches)}"
    rewinding = rewind is not None and request != run.history.last_rewind
    if earlier:
        origin = run.history.origin
        first = origin.step if origin and origin.is_branch else 0
        done = folder.require_step(rewind) if rewinding else max([first, *folder.saved_steps()])
        resume.check_same_past(run.config, earlier, done)
    folder.take(held)
    if not earlier and folder.existing_run():
        raise InputError(f"Another job has just started a run in {folder.path}.")
    if rewinding:
        folder.forget_after(done)
        run = replace(run, history=msgspec.structs.replace(run.history, last_rewind=request))
    elif rewind is not None:
        log.info(f"This run was already rewound {request}, so it carries on.")
    folder.write(run)


def _announce(run: Run, plan: Plan, batches: Batches) -> None:
    model = plan.model
    assert model.kernels.mesh is not None
    axes = [f"{axis} {size}" for axis, size in model.kernels.mesh.shape.items() if size > 1]
    log.info(
        f"{parameter_count(model):,} parameters; {run.steps:,} steps of {batches.size} x "
        f"{batches.context} tokens on {plan.device.name} ({', '.join(axes) or 'one device'})"
    )
    for source, epochs in zip(batches.corpus.sources, batches.epochs(run.steps), strict=True):
        log.info(f"{source.name}: {len(source.tokens):,} tokens, {epochs:.3g} epochs")
    log.info(f"Kernels: {model.kernels.describe(model.config, plan.row_length)}")
    if plan.micro_batches > 1 or model.remat != "none":
        log.info(
            f"Micro-batches: {plan.micro_batches} of {plan.micro_batch_size}; remat {model.remat}"
        )


def _memory_advice(config: Config, plan: Plan) -> str:
    return (
        f"Out of memory, with batch size {config.train.batch_size}, accumulation over "
        f"{plan.micro_batches} micro-batches of {plan.micro_batch_size} a device, and "
        f"rematerialisation '{plan.model.remat}'.\nLower --train.micro-batch-size, set "
        "--train.remat full, or raise --mesh.fsdp or --mesh.tensor. None changes the result."
    )
