"""Whether a pause changes an answer at temperature 0, beside a control of two runs that are not paused.

Each prompt runs three times through Headway, in a random order. Every run is interrupted by the same
question at the same token, but two opt out of pausing, so the question follows them.
"""

import asyncio
import itertools
import json
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
import httpx

from testbed import servers
from testbed.pausing import QUESTION

Messages = list[dict[str, str]]

_CHAT = "/v1/chat/completions"
_LIMIT_TOKENS, _LATEST_CUT_FRAME = 112, 30


@dataclass
class Run:
    pieces: list[str] = field(default_factory=list)
    leads: list[float] = field(default_factory=list)  # of each piece's log probability over the runner-up's
    usage: dict[str, int] = field(default_factory=dict)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def parts_from(self, other: "Run") -> int | None:
        """The place of its first piece that the other lacks. None if it has no such piece."""
        prefixes = enumerate(itertools.accumulate(self.pieces))
        return next((place for place, prefix in prefixes if not other.text.startswith(prefix)), None)


@dataclass
class Trial:
    paused: Run
    unpaused: Run
    again: Run


def compare(engine: servers.Server, prompts: Sequence[Messages], wanted: int) -> dict[str, str]:
    flags = ["--slots", "1", "--predictor", "testbed.pausing:AlwaysLong"]
    environment = {"PYTHONPATH": str(Path(__file__).parents[2])}
    rng, trials = random.Random(0), list[Trial]()
    with engine, servers.Headway(engine.url, flags=flags, environment=environment) as headway:
        for number, messages in enumerate(prompts):
            if len(trials) == wanted:
                break
            at_frame, runs = rng.randint(1, _LATEST_CUT_FRAME), {}
            for name in rng.sample(["paused", "unpaused", "again"], 3):
                runs[name] = asyncio.run(_interrupted(headway.url, messages, at_frame, f"{name}-{number}"))
            if headway.record(f"paused-{number}")["pauses"]:
                trials.append(Trial(**runs))
                click.echo(f"{type(engine).__name__}: {len(trials)} of {number + 1} paused", err=True)
                _show_parting(trials[-1], at_frame)
    return _findings(trials)


def _show_parting(trial: Trial, at_frame: int) -> None:
    unpaused = trial.unpaused
    if (place := unpaused.parts_from(trial.paused)) is not None:
        rest = trial.paused.text.removeprefix("".join(unpaused.pieces[:place]))
        click.echo(
            f"  asked at piece {at_frame}, parts at {place}, with a lead of {unpaused.leads[place]:.2f}: "
            f"{unpaused.pieces[max(place - 6, 0) : place + 2]!r}, but then {rest[:20]!r}",
            err=True,
        )


def _findings(trials: Sequence[Trial]) -> dict[str, str]:
    same = [each for each in trials if each.paused.text == each.unpaused.text]
    places = ((each.unpaused, each.unpaused.parts_from(each.paused)) for each in trials)
    leads = [run.leads[place] for run, place in places if place is not None]
    repeatable = [each for each in trials if each.again.text == each.unpaused.text]
    counts = {
        "Paused answers": len(trials),
        "Identical to the unpaused answer": len(same),
        "Control: two unpaused answers are identical": len(repeatable),
        "Changed by the pause, although the control repeated it": sum(
            each not in same for each in repeatable
        ),
        "Identical, but with other usage": sum(each.paused.usage != each.unpaused.usage for each in same),
    }
    usual_lead = statistics.median(lead for each in trials for lead in each.unpaused.leads)
    return {name: str(count) for name, count in counts.items()} | {
        "The best token's lead where they part, in nats: median, and most": (
            f"{statistics.median(leads):.2f}, {max(leads):.2f}" if leads else "-"
        ),
        "Its lead anywhere: median": f"{usual_lead:.2f}",
    }


async def _interrupted(url: str, messages: Messages, at_frame: int, request_id: str) -> Run:
    body: dict[str, Any] = {"model": "smol", "temperature": 0}
    long = body | {"messages": messages, "max_tokens": _LIMIT_TOKENS, "stream": True}
    long["stream_options"] = {"include_usage": True}
    headers = {"X-Headway-Class": "batch", "X-Request-Id": request_id}
    if not request_id.startswith("paused"):
        headers["X-Headway-Preempt"] = "off"
        long |= {"logprobs": True, "top_logprobs": 2}
    run, reached = Run(), asyncio.Event()
    async with httpx.AsyncClient(base_url=url, timeout=300, trust_env=False) as http:

        async def ask() -> None:
            await reached.wait()
            (await http.post(_CHAT, json=body | {"messages": QUESTION, "max_tokens": 4})).raise_for_status()

        asking = asyncio.create_task(ask())
        async with http.stream("POST", _CHAT, json=long, headers=headers) as response:
            async for line in response.raise_for_status().aiter_lines():
                if line.startswith("data: {"):
                    _add(run, json.loads(line.removeprefix("data: ")))
                if len(run.pieces) == at_frame:
                    reached.set()
        reached.set()
        await asking
    return run


def _add(run: Run, event: dict[str, Any]) -> None:
    if "error" in event:
        raise click.ClickException(f"the stream failed: {event['error']}")
    if usage := event.get("usage"):
        run.usage = {key: usage[key] for key in ("prompt_tokens", "completion_tokens")}
    for choice in event["choices"]:
        if piece := choice["delta"].get("content"):
            run.pieces.append(piece)
            if choice.get("logprobs"):
                best, second = choice["logprobs"]["content"][0]["top_logprobs"]
                run.leads.append(best["logprob"] - second["logprob"])
