"""Draft tokens for speculative decoding, by finding the latest tokens earlier in the text."""

import numpy as np

DRAFT_TOKENS = 7
SHORTEST_MATCH, LONGEST_MATCH = 3, 12


class PromptLookup:
    """Prompt-lookup decoding: drafts are copied from earlier in the text, with no draft model.

    Rejected drafts cost time, so after one it requires a longer match.
    """

    def __init__(self) -> None:
        self._min_match = SHORTEST_MATCH

    def draft(self, history: np.ndarray) -> np.ndarray | None:
        """What followed the longest earlier match of the history's end; of equals, the latest."""
        # Each match ends just before one of these indices, and grows backwards a token at a time.
        ends, matched = np.arange(1, len(history)), 0
        while matched < LONGEST_MATCH:
            longer = ends[ends > matched]
            longer = longer[history[longer - matched - 1] == history[-matched - 1]]
            if not len(longer):
                break
            ends, matched = longer, matched + 1
        if matched < self._min_match:
            return None
        # A continuation that is too short is repeated, as the text would if it were in a loop.
        return np.resize(history[ends[-1] :], DRAFT_TOKENS)

    def update(self, accepted: int) -> None:
        """Note how many tokens of the last draft were accepted."""
        was_useful = accepted >= 2
        change = -1 if was_useful else 1
        self._min_match = min(LONGEST_MATCH, max(SHORTEST_MATCH, self._min_match + change))
