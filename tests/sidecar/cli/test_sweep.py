import json
import math

import pytest
from click.testing import CliRunner

from policies.simulation.sweep import _highest
from sidecar.cli import main


@pytest.fixture
def sweep(tmp_path):
    def run(*flags, count=150, input_tokens=6000, output_tokens=12, gap_s=1):
        lines = (f"{step * gap_s},{input_tokens},{output_tokens}\n" for step in range(count))
        (trace := tmp_path / "trace.csv").write_text(
            "arrival_s,input_tokens,output_tokens\n" + "".join(lines)
        )
        return CliRunner().invoke(main, ["simulate", str(trace), "--sweep-gpus", "3", *flags])

    return run


def test_a_tight_token_target_calls_for_a_pool(sweep):
    report = json.loads(sweep("--ttft-s", "1", "--token-s", "0.012", "--json", output_tokens=40).stdout)
    assert [(each["prefill"], each["decode"]) for each in report["ratios"]] == [(0, 3), (1, 2), (2, 1)]
    assert report["recommended"] == max(report["ratios"], key=lambda each: each["requests_per_s"])
    assert report["recommended"]["prefill"] > 0


def test_a_loose_one_does_not(sweep):
    assert "no prefill pool" in sweep("--ttft-s", "1", "--token-s", "1").stdout


@pytest.mark.parametrize(
    ("flags", "trace", "complaint"),
    [
        (["--load", "1"], {}, "only --prefill and --decode"),
        ([], {"count": 5}, "at least 100 requests"),
        ([], {"gap_s": 0}, "no rate to vary"),
        ([], {"input_tokens": 10**6}, "does not fit"),
    ],
)
def test_what_cannot_be_swept_is_refused(sweep, flags, trace, complaint):
    result = sweep(*flags, **trace)
    assert (result.exit_code, complaint in result.stderr) == (2, True)


@pytest.mark.parametrize("guess", [0.5, 37, 900])
def test_the_search_finds_the_edge_from_any_guess(guess):
    assert 37 / 1.02 <= _highest(lambda per_s: per_s <= 37, guess) <= 37
    assert (_highest(lambda _: True, guess), _highest(lambda _: False, guess)) == (math.inf, 0)
