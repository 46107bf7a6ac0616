"""Ollama gives two names for one file of weights the same runner, and lists only the first as loaded."""

from cachetools import FIFOCache

_MAX_MODELS = 1024


class Aliases:
    def __init__(self) -> None:
        self._hidden_among: FIFOCache[str, frozenset[str]] = FIFOCache(_MAX_MODELS)

    def resident(self, listed: frozenset[str], answered: str | None = None) -> frozenset[str]:
        """The models in memory. `answered` was at work just before the backend made its list."""
        if answered and listed:
            self._hidden_among[answered] = listed
        for model in listed:
            self._hidden_among.pop(model, None)
        return listed | {model for model, among in self._hidden_among.items() if among <= listed}
