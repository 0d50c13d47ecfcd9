"""Guessing what comes next by finding the latest tokens earlier in the text."""

import numpy as np

GUESSES = 7
SHORTEST_MATCH, LONGEST_MATCH = 3, 12


class Drafter:
    """Wrong guesses cost time, so after them it asks for a longer match."""

    def __init__(self) -> None:
        self._needed = SHORTEST_MATCH

    def guesses(self, history: np.ndarray) -> np.ndarray | None:
        """What followed the longest match; of equals, the latest."""
        after, matched = np.arange(1, len(history)), 0
        while matched < LONGEST_MATCH:
            places = after[after > matched]
            places = places[history[places - matched - 1] == history[-matched - 1]]
            if not len(places):
                break
            after, matched = places, matched + 1
        return np.resize(history[after[-1] :], GUESSES) if matched >= self._needed else None

    def learn(self, right: int) -> None:
        change = 1 if right < 2 else -1
        self._needed = min(LONGEST_MATCH, max(SHORTEST_MATCH, self._needed + change))
