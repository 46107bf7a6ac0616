"""The simulator's mean and p95 latency against real Ollama, on the runs that `benchmarks.burst` saved.

DATA_DIR is the folder that those runs drew from. The engine's two speeds are fitted on the first direct run
with one slot, and its batch slowdown on the first direct run with more. All other runs are predictions, from
each request's token counts and, through Headway, the bundled predictor's forecast of its prompt.

Ollama takes requests that come together in an order of its own, so a direct run is replayed in that order.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from scipy.optimize import minimize_scalar

from benchmarks.conversations import Prompt, read_conversations
from policies.config import SchedulerConfig
from policies.estimates.length import Length
from policies.ordering import Fair
from policies.simulation.report import Spread, spread
from policies.simulation.simulator import simulate, simulate_direct
from policies.simulation.slot_engine import EngineSpec
from policies.simulation.workload import Request
from predictor import Predictor, load_predictor
from sidecar.protocols import read_prompt

MAX_ERROR = 0.15

Run = Mapping[str, Any]


def fit_speeds(run: Run) -> EngineSpec:
    """With one slot, each request starts when the one before it ends."""
    rows = sorted(run["requests"], key=lambda row: row["first_token_s"])
    pairs = list(zip(rows[1:], rows, strict=False))
    prefill_s = sum(row["first_token_s"] - before["finish_s"] for row, before in pairs)
    decode_s = sum(row["finish_s"] - row["first_token_s"] for row in rows)
    return EngineSpec(
        prefill_tokens_per_s=sum(row["prompt_tokens"] for row, _ in pairs) / prefill_s,
        decode_tokens_per_s=sum(row["output_tokens"] - 1 for row in rows) / decode_s,
    )


def fit_slowdown(run: Run, engine: EngineSpec) -> EngineSpec:
    """To the time of the whole burst."""
    real_s: float = max(row["finish_s"] for row in run["requests"])

    def error_s(slowdown: float) -> float:
        spec = replace(engine, slots=run["slots"], batch_slowdown=slowdown)
        return abs(max(direct_latencies_s(run, spec)) - real_s)

    return replace(engine, batch_slowdown=float(minimize_scalar(error_s, bounds=(0, 4)).x))


def direct_latencies_s(run: Run, engine: EngineSpec) -> list[float]:
    rows = sorted(run["requests"], key=lambda row: row["first_token_s"])
    requests = [
        Request(prompt_tokens=row["prompt_tokens"], output_tokens=row["output_tokens"]) for row in rows
    ]
    return [row.latency_s for row in simulate_direct(requests, engine).rows]


def proxied_latencies_s(
    run: Run, engine: EngineSpec, prompts: Mapping[str, Prompt], predictor: Predictor
) -> list[float]:
    requests = []
    for row in run["requests"]:
        body = {
            "model": run["model"],
            "messages": prompts[row["id"]].messages,
            "max_tokens": run["max_tokens"],
        }
        requests.append(
            Request(
                arrival_s=row["arrival_s"],
                prompt_tokens=row["prompt_tokens"],
                output_tokens=row["output_tokens"],
                length=Length(*predictor.predict(read_prompt(body)), limit=run["max_tokens"]),
            )
        )
    return [row.latency_s for row in simulate(requests, engine, Fair(SchedulerConfig())).rows]


def read_runs(paths: Sequence[Path]) -> list[Run]:
    runs = [
        saved | run for path in paths for saved in [json.loads(path.read_bytes())] for run in saved["runs"]
    ]
    if any(row["error"] for run in runs for row in run["requests"]):
        raise click.UsageError("a run has failed requests, so it cannot be replayed")
    return sorted(runs, key=lambda run: (run["slots"], run["burst"]))


def compared(real: Spread | None, simulated: Spread | None) -> list[tuple[float, float]]:
    assert real and simulated
    return [(real.mean, simulated.mean), (real.p95, simulated.p95)]


@click.command(help=__doc__)
@click.argument("data_dir", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument(
    "saved", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
def main(data_dir: Path, saved: Sequence[Path]) -> None:
    runs = read_runs(saved)
    serial = next((run for run in runs if run["side"] == "direct" and run["slots"] == 1), None)
    batched = next((run for run in runs if run["side"] == "direct" and run["slots"] > 1), None)
    if serial is None:
        raise click.UsageError("the speeds need a direct run with one slot")
    fitted = fit_slowdown(batched, fit_speeds(serial)) if batched else fit_speeds(serial)
    click.echo(
        f"Prefill {fitted.prefill_tokens_per_s:.0f} and decode {fitted.decode_tokens_per_s:.1f} tokens/s, "
        f"batch slowdown {fitted.batch_slowdown:.2f}\n"
    )
    prompts = {prompt.id: prompt for conversation in read_conversations(data_dir) for prompt in conversation}
    predictor = load_predictor()

    click.echo(
        "| Slots | Burst | Side | Mean: real / simulated | p95: real / simulated |\n|--:|--:|---|--:|--:|"
    )
    errors = []
    for run in runs:
        engine = replace(fitted, slots=run["slots"])
        if run["side"] == "direct":
            latencies_s = direct_latencies_s(run, engine)
        else:
            latencies_s = proxied_latencies_s(run, engine, prompts, predictor)
        pairs = compared(spread(row["latency_s"] for row in run["requests"]), spread(latencies_s))
        cells = " | ".join(f"{real:.1f} / {ours:.1f} s ({ours / real - 1:+.1%})" for real, ours in pairs)
        is_fitted = run is serial or run is batched
        click.echo(f"| {run['slots']} | {run['burst']} | {run['side']}{' (fitted)' * is_fitted} | {cells} |")
        errors += [] if is_fitted else [abs(ours / real - 1) for real, ours in pairs]
    if errors:
        click.echo(f"\nWorst error of a prediction: {max(errors):.1%} (target <= {MAX_ERROR:.0%})")


if __name__ == "__main__":
    main()
