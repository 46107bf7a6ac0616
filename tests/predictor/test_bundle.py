import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from predictor import Prompt, Turn
from predictor.features import extract_features
from predictor.lookups import INPUT_NAMES, JoinedLookups, Lookup
from predictor.manifest import BUNDLED_DIRECTORY

TEXT = st.text(st.characters() | st.just("\ud800"), max_size=600)
PROMPTS = st.builds(
    Prompt,
    turns=st.lists(
        st.builds(Turn, st.sampled_from(["system", "user", "assistant", "tool"]), TEXT), max_size=4
    ),
    model=TEXT,
    token_limit=st.none() | st.integers(),
    tool_count=st.integers(0, 1000),
    json_output=st.booleans(),
    thinking=st.none() | st.booleans(),
    stop=st.tuples(TEXT),
    effort=st.none() | TEXT,
    thinking_budget=st.none() | st.integers(),
    calls=st.lists(TEXT, max_size=5),
)
QUESTION = "Explain how a jet engine works."


def ask(text, **options):
    return Prompt([Turn("user", text)], **options)


def steps(tool, answer_chars):
    turns = [Turn("user", "Fix the build."), *[Turn("assistant", "x" * answer_chars), Turn("tool", "ok")] * 4]
    return Prompt(turns, calls=[tool, ""] * 4)


@settings(deadline=None)
@given(PROMPTS)
def test_any_request_gets_an_ordered_finite_forecast(bundled, prompt):
    p10, p50, p90, mean = bundled.predict(prompt)
    assert 0 < p10 <= p50 <= p90 < math.inf
    assert p10 <= mean < math.inf


@pytest.mark.parametrize(
    ("shorter", "longer"),
    [
        (ask("What is the capital of Peru?"), ask("Write an essay about the history of Peru.")),
        (ask("Describe Rome in one word."), ask("Describe Rome in 200 words.")),
        (ask("Describe Rome in 200 words."), ask("Describe Rome in 2,000 words.")),
        (ask("Опиши Рим одним словом."), ask("Опиши Рим, 1500 слов.")),
        (ask("用一句话介绍罗马"), ask("用三千字介绍罗马")),
        (ask(QUESTION), ask(QUESTION, thinking=True)),
        (ask(QUESTION, stop=("\n",)), ask(QUESTION)),
        (ask(QUESTION, json_output=True), ask(QUESTION)),
        (ask(QUESTION, thinking=True, effort="low"), ask(QUESTION, thinking=True, effort="high")),
        (ask(QUESTION, thinking=True, thinking_budget=100), ask(QUESTION, thinking=True)),
        (steps("grep", 100), steps("grep", 3000)),
        (Prompt([Turn("system", "Reply in one sentence."), Turn("user", QUESTION)]), ask(QUESTION)),
    ],
)
def test_the_bundled_model_ranks_plain_cases(bundled, shorter, longer):
    assert bundled.predict(shorter).mean * 1.25 < bundled.predict(longer).mean


def test_only_a_known_model_name_changes_a_forecast(bundled):
    unnamed = bundled.predict(ask(QUESTION))
    assert bundled.predict(ask(QUESTION, model="never-heard-of:7b")) == unnamed
    assert bundled.predict(ask(QUESTION, model="o3-mini-2025-01-31")).mean > unnamed.mean


def test_batches_and_threads_agree_with_single_forecasts(bundled):
    rows = [extract_features(ask(f"Write {words} words. " * (words % 9))) for words in range(400)]
    singly = [bundled.forecast(row) for row in rows]

    assert bundled.forecast_many(rows) == [pytest.approx(forecast, rel=1e-3) for forecast in singly]
    assert bundled.forecast_many([]) == []
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(bundled.forecast, rows)) == singly


def test_every_finite_half_precision_number_is_looked_up_exactly():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    table = halves[np.isfinite(halves)].reshape(-1, 1)
    rows = JoinedLookups([Lookup(table, {})], [len(INPUT_NAMES)])._rows(
        np.arange(len(table), dtype="<i4").tobytes()
    )
    assert np.array_equal(rows, table.astype(np.float32))


def test_the_bundle_is_at_most_5_mb():
    assert sum(path.stat().st_size for path in BUNDLED_DIRECTORY.iterdir()) <= 5_000_000


def test_importing_is_light_and_serving_needs_no_training_library():
    program = """
import os, sys, predictor
assert not {"numpy", "onnxruntime"} & set(sys.modules)
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
predictor.load_predictor().predict(predictor.Prompt())
assert not {"xgboost", "scipy", "onnx", "matplotlib"} & set(sys.modules)
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
