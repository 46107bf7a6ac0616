"""What makes a real engine's answer get paused: a long request, a short one and a forecast."""

from predictor import Forecast, Prompt

QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
ESSAY = [{"role": "user", "content": "Write a detailed 2,000-word essay on the history of the Roman Empire."}]


class AlwaysLong:
    """Makes every answer look worth pausing, whatever the bundled model would forecast."""

    def predict(self, prompt: Prompt) -> Forecast:
        return Forecast(2000, 3000, 4000, 3000)
