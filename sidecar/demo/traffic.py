"""Sample traffic, narrated: waves of long requests, each with short ones sent right behind."""

import asyncio
import itertools
import statistics
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from policies.simulation.report import Row
from sidecar.bench.endpoint import Endpoint
from sidecar.bench.replay import replay, warm_up
from sidecar.bench.workload import Request

_LONG = (
    "Write an essay on the history of railways.",
    "Write a detailed guide to baking bread.",
    "Write a long story about a night ferry.",
    "Write a detailed report on wind power.",
    "Write an essay on why we sleep.",
    "Write a detailed tutorial on SQL joins.",
)
_SHORT = (
    "Is the sun a star? Answer yes or no.",
    "What is the capital of Norway?",
    'Translate "good morning" into Spanish.',
    "What is 12 times 12?",
    "In one word, what colour is a lemon?",
    "Who painted the Mona Lisa?",
    "Give one synonym for happy.",
    "How many days are in a leap year?",
)
# Nothing queues at an idle server, so each wave opens with a request that keeps it busy for a moment.
_OPENER = {"prompt": "Describe a busy railway station.", "max_tokens": 48}
_LONG_PER_WAVE = 4
_SHORT_PER_WAVE = 4
_MAX_TOKENS = 256  # for long and short alike, so that only the forecast tells them apart
_PAUSE_S = 2.0


async def run_traffic(endpoint: Endpoint, console: Console) -> None:
    """Send waves until cancelled. Raises `EndpointError` if the model does not answer."""
    await warm_up(endpoint, [Request(0.0, _OPENER)])
    long, short = itertools.cycle(_LONG), itertools.cycle(_SHORT)
    for number in itertools.count(1):
        console.print(f"\nWave {number}: long requests first, then short ones. As they finish:", style="bold")
        prompts = [*itertools.islice(long, _LONG_PER_WAVE), *itertools.islice(short, _SHORT_PER_WAVE)]
        await _wave(endpoint, prompts, console)
        await asyncio.sleep(_PAUSE_S)


async def _wave(endpoint: Endpoint, prompts: Sequence[str], console: Console) -> None:
    bodies = [_OPENER, *({"prompt": prompt, "max_tokens": _MAX_TOKENS} for prompt in prompts)]
    unfinished = set(range(len(bodies)))

    def narrate(row: Row) -> None:
        unfinished.remove(row.request)
        overtaken = sum(other < row.request for other in unfinished)
        console.print(_line(row, str(bodies[row.request]["prompt"]), overtaken))

    console.print(f"{'sent':>4} {'took':>7} {'tokens':>6}  prompt", style="dim")
    rows = await replay(endpoint, [Request(0.0, body | {"think": False}) for body in bodies], narrate)
    if not any(row.error for row in rows):
        long_s = statistics.median(row.latency_s for row in rows[1:-_SHORT_PER_WAVE])
        short_s = statistics.median(row.latency_s for row in rows[-_SHORT_PER_WAVE:])
        console.print(f"Median: {short_s:.1f} s for the short requests, {long_s:.1f} s for the long ones.")


def _line(row: Row, prompt: str, overtaken: int) -> Text:
    line = Text(f"{f'#{row.request + 1}':>4} {row.latency_s:5.1f} s {row.output_tokens:6}  {prompt:44}")
    if row.error is not None:
        line.append(f"failed: {row.error}", style="red")
    elif overtaken:
        line.append(f"overtook {overtaken}", style="green")
    line.rstrip()
    return line
