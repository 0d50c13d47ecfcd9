"""Which run a command stands for. A real run and a dry run get their answers and refusals here."""

import hashlib
from collections.abc import Sequence

import msgspec

from quillax.common.files import PathLike, as_path, shown
from quillax.config import Config
from quillax.data.batching.position import Position
from quillax.data.corpus import Corpus
from quillax.data.packed_corpus import open_data
from quillax.data.reading import sources
from quillax.errors import InputError
from quillax.interop.stored import StoredModel
from quillax.model import Kernels, Transformer
from quillax.saved.run_folder import History, Run, RunFolder
from quillax.tokenizers.tokenizer import Tokenizer
from quillax.train import resume
from quillax.train.metrics import check_trackers
from quillax.train.origin import Parent, open_embedding_source
from quillax.train.plan import count_steps


class Preflight:
    """Works out whether a command starts, resumes, branches or rewinds a run.

    It changes nothing in the folder, and opens no model that the user has not named.
    """

    def __init__(
        self,
        config: Config,
        run_dir: PathLike,
        from_model: PathLike | None = None,
        from_step: int | None = None,
        stop_after: int | None = None,
        rewind: int | None = None,
    ) -> None:
        if stop_after is not None and stop_after < 1:
            raise InputError(f"stop-after is {stop_after}, but steps are counted from 1.")
        check_trackers(config.train)
        self.folder = RunFolder(run_dir)
        self.existing_run = self.folder.existing_run()
        self.saved_steps = self.folder.saved_steps() if self.existing_run else []
        self.result = self.folder.result() if self.existing_run else None

        self.parent = self._parent(config, from_model, from_step)
        self.config = resume.continued(config, self.existing_run) if self.existing_run else config
        if self.parent:
            self.config = self.parent.check_config(self.config)
        self.starting_model = self.parent.stored if self.parent else self._embedding_source(config)

        self._rewind_request = f"to step {rewind}, skipping {list(self.config.train.skip_batches)}"
        last_rewind = self.existing_run.history.last_rewind if self.existing_run else None
        is_repeat = last_rewind == self._rewind_request
        self.rewind = None if rewind is None or is_repeat else self.folder.require_step(rewind)
        """The step to go back to, unless that has been done already."""

    @property
    def completed_steps(self) -> int:
        """Where training picks up: after a rewind, at a branch, or at the last save."""
        if self.rewind is not None:
            return self.rewind
        if self.result:
            return self.result.step
        if self.parent and self.parent.origin.is_branch:
            return self.parent.origin.step
        return max(self.saved_steps, default=0)

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The run's or its starting model's own copy, unless the user names another."""
        asked = self.config.data.tokenizer
        if self.existing_run and asked in (None, self.existing_run.config.data.tokenizer):
            return self.existing_run.tokenizer
        model = self.starting_model
        if model and asked in (None, model.config.data.tokenizer, model.location):
            return model.tokenizer
        return None

    @property
    def data_rules(self) -> int:
        """The version of the logic that picks data files and their formats. See `sources.RULES`.

        A run keeps the version that it started with, as does a branch on the same data.
        """
        if self.existing_run:
            return self.existing_run.history.data_rules
        branched_run = self.parent.branched_run if self.parent else None
        if branched_run and _absolute(branched_run.config.data.paths) == _absolute(
            self.config.data.paths
        ):
            return branched_run.history.data_rules
        return sources.RULES

    def open_corpus(self, *, verify: bool = True) -> Corpus:
        with sources.following_rules(self.data_rules):
            corpus = open_data(self.config, self.tokenizer, verify=verify)
        if self.starting_model:
            resume.check_same_tokenizer(corpus.tokenizer, self.starting_model.tokenizer)
        if self.existing_run:
            resume.check_same_data(corpus, self.existing_run)
        if self.config.train.eval_contexts and corpus.packed_length:
            raise InputError("train.eval-contexts is for plain text, not for chats or pairs.")
        return corpus

    def build_run(self, corpus: Corpus, kernels: Kernels) -> tuple[Run, Transformer]:
        """The run as it will be recorded, and its model."""
        chosen = {
            "precision": self.config.train.precision or kernels.precision,
            "sequence_length": corpus.packed_length or self.config.train.sequence_length,
        }
        config = self.config.resolved().updated({"train": chosen})
        model = Transformer.sized(config.model, corpus.tokenizer.vocab_size, kernels)
        if self.existing_run and not self.parent:
            resume.check_past_skips_unchanged(config, self.existing_run, self.completed_steps)
            # A fingerprint only samples a large token file, and a digest hashes its content.
            # An older run may have no digests, so add them.
            digests = self.existing_run.history.data_digests | corpus.digests
            history = msgspec.structs.replace(self.existing_run.history, data_digests=digests)
        else:
            history = self._new_history(config, model, corpus)
        if self.rewind is not None:
            history = msgspec.structs.replace(history, last_rewind=self._rewind_request)
        return Run(config, corpus.tokenizer, history), model

    def count_steps(self, config: Config, model: Transformer, tokens: Sequence[int]) -> int:
        """The length of a new run, given each source's count of tokens."""
        steps = count_steps(config, model, list(tokens))
        if steps <= self.completed_steps:
            raise InputError(
                f"The budget is {steps:,} steps, and counts the {self.completed_steps:,} before "
                "the branch. Raise it."
            )
        return steps

    def _new_history(self, config: Config, model: Transformer, corpus: Corpus) -> History:
        steps = self.count_steps(config, model, [len(source.tokens) for source in corpus.sources])
        parent = self.parent
        history = History(
            steps,
            corpus.fingerprint,
            corpus.fingerprints,
            position=parent.position(config, corpus) if parent else Position(),
            origin=parent.origin if parent else None,
            ramp=parent.ramp(config, steps) if parent else None,
            data_digests=corpus.digests,
            data_rules=self.data_rules,
        )
        # Checkpoints carry the identity, so that one from another run is not taken for this one's.
        facts = msgspec.json.encode([history, resume.fixed_settings(config)], order="sorted")
        return msgspec.structs.replace(history, identity=hashlib.sha256(facts).hexdigest()[:16])

    @property
    def _has_weights(self) -> bool:
        return bool(self.saved_steps or self.result)

    def _parent(self, config: Config, location: PathLike | None, step: int | None) -> Parent | None:
        """Open the model that --from names, never one that the untrusted run folder names."""
        if location is None and step is not None:
            raise InputError("--from-step needs --from, the run to branch from.")
        if self.existing_run:
            origin = self.existing_run.history.origin
            started_from = f"step {origin.step} of {origin.run}" if origin else "nothing"
            if location is None and origin and not self._has_weights:
                raise InputError(
                    f"This run was to start from {started_from}, and has no checkpoint of its "
                    "own yet. Give --from again."
                )
            if location is not None and not (origin and step == origin.branch_step):
                raise InputError(
                    f"This folder holds a run that started from {started_from}. Name a new folder."
                )
        if location is None or self._has_weights:
            return None
        return Parent.at(location, step, config)

    def _embedding_source(self, asked: Config) -> StoredModel | None:
        source = self.config.train.embeddings_from
        if not source or self._has_weights:
            return None
        if not asked.train.embeddings_from:
            raise InputError(
                f"This run was to start with the embeddings of {source}, and has no checkpoint of "
                "its own yet. Give --train.embeddings-from again."
            )
        return open_embedding_source(self.config)


def _absolute(paths: Sequence[str]) -> list[str]:
    """As a run's record has them."""
    return [shown(as_path(path)) for path in paths]
