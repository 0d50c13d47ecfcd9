"""Draft tokens for speculative decoding, by finding the latest tokens earlier in the text."""

import numpy as np

DRAFT_TOKENS = 7
SHORTEST_MATCH, LONGEST_MATCH = 3, 12


class PromptLookup:
    """Rejected drafts cost time, so after them it asks for a longer match."""

    def __init__(self) -> None:
        self._needed = SHORTEST_MATCH

    def draft(self, history: np.ndarray) -> np.ndarray | None:
        """What followed the longest match; of equals, the latest."""
        after, matched = np.arange(1, len(history)), 0
        while matched < LONGEST_MATCH:
            candidates = after[after > matched]
            candidates = candidates[history[candidates - matched - 1] == history[-matched - 1]]
            if not len(candidates):
                break
            after, matched = candidates, matched + 1
        return np.resize(history[after[-1] :], DRAFT_TOKENS) if matched >= self._needed else None

    def update(self, accepted: int) -> None:
        """Note how many tokens of the last draft were accepted."""
        change = 1 if accepted < 2 else -1
        self._needed = min(LONGEST_MATCH, max(SHORTEST_MATCH, self._needed + change))
