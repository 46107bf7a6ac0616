"""`headway simulate --sweep-gpus`: the rate that each prefill:decode ratio can serve, and which to choose."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import click
import orjson
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table
from rich.text import Text

from policies.config import SchedulerConfig
from policies.simulation.batching_spec import BatchingSpec
from policies.simulation.sweep import ON_TARGET_SHARE, Finding, Sweep
from sidecar.errors import BadInput

_WORTH_A_POOL = 1.05  # a pool is more to run, and a smaller gain is within the search's error
_MIN_REQUESTS = 100


def engine(chunk_tokens: int | None, prefill_per_s: float | None, decode_per_s: float | None) -> BatchingSpec:
    """Another model or GPU is the default one, with its compute and its memory traffic scaled."""
    spec = BatchingSpec()
    compute = 1 / (prefill_per_s * spec.token_s) if prefill_per_s else 1.0
    memory = 1 / (decode_per_s * spec.step_s) if decode_per_s else 1.0
    return replace(
        spec,
        chunk_tokens=chunk_tokens or spec.chunk_tokens,
        token_s=spec.token_s * compute,
        attention_s=spec.attention_s * compute,
        step_s=spec.step_s * memory,
        kv_read_s=spec.kv_read_s * memory,
    )


def with_targets(rules: SchedulerConfig, ttft_s: float | None, token_s: float | None) -> SchedulerConfig:
    classes = {
        name: replace(each, ttft_s=ttft_s or each.ttft_s, token_s=token_s or each.token_s)
        for name, each in rules.classes.items()
    }
    return replace(rules, classes=classes)


def report(sweep: Sweep, *, as_json: bool) -> None:
    """Raises BadInput."""
    _check(sweep)
    console = Console(stderr=True)
    steps = track(
        _each_ratio(sweep),
        "Simulating",
        sweep.engines,
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    findings = list(steps)
    if as_json:
        click.echo(_as_json(sweep, findings))
    else:
        _print_table(sweep, findings, Console())


def _check(sweep: Sweep) -> None:
    requests, most_tokens = sweep.requests, sweep.spec.longest_sequence_tokens
    if len(requests) < _MIN_REQUESTS:
        raise BadInput(f"a sweep needs at least {_MIN_REQUESTS} requests, and there are {len(requests)}")
    if requests[0].arrival_s == requests[-1].arrival_s:
        raise BadInput("these requests all arrive at once, so they have no rate to vary")
    if (tokens := max(each.prompt_tokens + each.output_tokens for each in requests)) > most_tokens:
        raise BadInput(
            f"a request of {tokens:,} tokens does not fit the engine's KV cache of {most_tokens:,}"
        )


def _each_ratio(sweep: Sweep) -> Iterator[Finding]:
    finding = Finding(0.0, 0)
    for prefillers in range(sweep.engines):
        yield (finding := sweep.best(range(prefillers, prefillers + 1), finding))


def recommended(findings: Sequence[Finding]) -> Finding | None:
    """`findings` begin with no pool. None if no ratio meets the targets at any rate."""
    best = max(findings, key=lambda each: each.per_s)
    if not best.per_s:
        return None
    return best if best.per_s > _WORTH_A_POOL * findings[0].per_s else findings[0]


def _as_json(sweep: Sweep, findings: Sequence[Finding]) -> str:
    def entry(each: Finding) -> dict[str, float]:
        # An infinite rate is written as null.
        return {
            "prefill": each.prefillers,
            "decode": sweep.engines - each.prefillers,
            "requests_per_s": each.per_s,
        }

    choice = recommended(findings)
    report = {
        "simulated": True,
        "requests": len(sweep.requests),
        "mode": sweep.config.split_mode,
        "engine": sweep.spec,
        "ratios": list(map(entry, findings)),
        "recommended": choice and entry(choice),
    }
    return orjson.dumps(report, option=orjson.OPT_INDENT_2).decode()


def _print_table(sweep: Sweep, findings: Sequence[Finding], console: Console) -> None:
    headings = (Column(each, justify="right") for each in ("prefill", "decode", "requests a second"))
    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False)
    for per_s, prefillers in findings:
        table.add_row(
            str(prefillers), str(sweep.engines - prefillers), f"{per_s:,.1f}" if per_s < math.inf else "any"
        )
    console.print(
        Text(
            f"Simulated: {len(sweep.requests):,} requests on {sweep.engines} GPUs, "
            f"mode {sweep.config.split_mode}.\n"
            f"The highest rate at which {ON_TARGET_SHARE:.0%} meet both targets:"
        )
    )
    console.print(table)
    console.print(Text(_advice(sweep, recommended(findings))))


def _advice(sweep: Sweep, choice: Finding | None) -> str:
    if choice is None:
        return "No ratio meets these targets at any rate. Loosen them, or simulate a faster engine."
    if choice.per_s == math.inf:
        return "These requests are too few to overload the fleet. Give more, or tighten the targets."
    if not choice.prefillers:
        return "Recommended: no prefill pool. Splitting does not pay here."
    return f"Recommended: {choice.prefillers} prefill and {sweep.engines - choice.prefillers} decode."
