"""From a step to a place in the data, allowing for skipped batches and for branches."""

from collections.abc import Sequence

import msgspec

from quillax.config import Config
from quillax.config.settings import Natural, Seed, Size
from quillax.data.batching.shuffle import interleaved_counts


class EarlierOrder(msgspec.Struct, frozen=True):
    """An ancestor read this many examples of a source, in the order of this length and seed."""

    examples: Natural
    row_length: Size
    seed: Seed


class Position(msgspec.Struct, frozen=True):
    """A mixture began after this many batches, when each source had given this many examples."""

    batches: int = 0
    examples: dict[str, int] = {}
    """By the source's fingerprint."""
    earlier: dict[str, list[EarlierOrder]] = {}
    """What was read of each source in other orders, oldest first."""

    def after(self, step: int, config: Config, fingerprints: Sequence[str]) -> "Position":
        """Where the run that has these settings stands after a step."""
        batches = batch_number(step, config.train.skipped_ranges)
        total = (batches - self.batches) * config.train.batch_size
        counts = zip(fingerprints, interleaved_counts(total, config.data.shares), strict=True)
        read = {
            fingerprint: self.examples.get(fingerprint, 0) + count for fingerprint, count in counts
        }
        return Position(batches, self.examples | read, self.earlier)

    def with_counts_archived(self, config: Config) -> "Position":
        """Move the counts to `earlier`, under `config`'s shuffle order, before a new one begins."""
        earlier = dict(self.earlier)
        for fingerprint, count in self.examples.items():
            order = EarlierOrder(count, config.row_length, config.train.seed)
            earlier[fingerprint] = [*earlier.get(fingerprint, []), order]
        return Position(self.batches, {}, earlier)


def batch_number(step: int, skipped: Sequence[range]) -> int:
    """The batch that a step reads. Both count from 1, and agree until a batch is skipped."""
    for span in skipped:
        if step >= span.start:
            step += len(span)
    return step
