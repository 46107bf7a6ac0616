"""A predictor that shows in its forecast what it was told of thinking."""

from predictor import Forecast

PREDICTOR = f"{__name__}:ByThinking"
_TOKENS = {None: 100, False: 50, True: 1000}


class ByThinking:
    def predict(self, prompt):
        tokens = _TOKENS[prompt.thinking]
        return Forecast(tokens * 0.8, tokens, tokens * 1.2, tokens)


def thinking_told(reply):
    tokens = int(reply.raise_for_status().headers["X-Headway-Predicted-Tokens"])
    return next(told for told, each in _TOKENS.items() if each == tokens)
