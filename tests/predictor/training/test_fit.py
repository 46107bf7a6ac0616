from dataclasses import replace

import numpy as np
import pytest

from predictor import Prompt, Turn
from predictor.bundle import Bundle
from predictor.evaluation import outcomes_of
from predictor.example import Example
from predictor.features import extract_features
from predictor.scoring import score
from predictor.training import STEPS, TrainingError, fit, train

# No general model could know these lengths.
MEDIAN_TOKENS = {"amber": 30, "birch": 120, "cedar": 400, "delta": 1500}
FILLER = ["job", "queue", "shelf", "order", "north", "batch", "river", "stone", "paper", "cloud", "glass"]


def ask(text, model=""):
    return extract_features(Prompt([Turn("user", text)], model))


def traffic(count, seed, model="", scale=1):
    random = np.random.default_rng(seed)
    return [
        Example(
            ask(f"Run {kind} on {' '.join(random.choice(FILLER, 5))}", model),
            scale * MEDIAN_TOKENS[kind] * random.lognormal(0, 0.4),
        )
        for kind in random.choice(list(MEDIAN_TOKENS), count)
    ]


def scores(bundle, examples=None):
    return score(outcomes_of(bundle, examples or traffic(1000, seed=99)))


@pytest.fixture(scope="module")
def adapted(bundled):
    return train(traffic(300, seed=0), bundled)


def test_a_few_hundred_examples_teach_a_prior_new_traffic(bundled, adapted):
    after = scores(adapted)
    assert scores(bundled).tau < 0.4
    assert after.tau > 0.65
    assert 0.7 < after.coverage < 0.92
    assert after.mean_ratio == pytest.approx(1, abs=0.15)


def test_what_the_prior_knew_survives(adapted):
    short, long = (adapted.forecast(ask(f"Describe Rome in {size}.")) for size in ("one word", "2,000 words"))
    assert long.mean > 3 * short.mean


def test_ten_examples_that_agree_with_the_prior_barely_move_it(bundled):
    rows = [ask(f"Explain {word} to me.") for word in FILLER[:10]]
    noise = np.exp(np.linspace(-0.8, 0.8, 10))
    examples = [
        Example(row, bundled.forecast(row).p50 * factor) for row, factor in zip(rows, noise, strict=True)
    ]
    other = ask("Write an essay about tides.")

    assert list(train(examples, bundled).forecast(other)) == pytest.approx(
        list(bundled.forecast(other)), rel=0.5
    )


def test_from_scratch_it_learns_and_reports_each_step():
    steps = []
    assert scores(train(traffic(600, seed=1), on_step=steps.append)).tau > 0.65
    assert tuple(steps) == STEPS


def test_a_capped_reply_is_a_lower_bound(bundled):
    limits = np.random.default_rng(7).choice([200, 1000, 100_000], 600)
    capped = [
        row._replace(tokens=min(row.tokens, limit), cut_short=row.tokens >= limit)
        for row, limit in zip(traffic(600, seed=2), limits, strict=True)
    ]
    taken_as_lengths = [row._replace(cut_short=False) for row in capped]

    assert scores(train(taken_as_lengths, bundled)).mean_ratio < 0.7
    assert scores(train(capped, bundled)).mean_ratio == pytest.approx(1, abs=0.2)


def test_it_learns_how_wordy_each_model_is(bundled):
    bundle = train(traffic(200, 3, "terse") + traffic(200, 4, "wordy", scale=3), bundled)
    terse, wordy = (bundle.forecast(ask("Run cedar on job queue", model)).p50 for model in ("terse", "wordy"))
    assert wordy / terse == pytest.approx(3, rel=0.3)


def test_weights_decide_between_examples_that_disagree(bundled):
    flood = [row._replace(weight=0.01) for row in traffic(600, seed=5, scale=20)]
    assert scores(train(traffic(300, seed=0) + flood, bundled)).mean_ratio < 1.5


def test_one_prompt_repeated_is_enough(bundled):
    bundle = train([Example(ask("status?"), 700, group="one")] * 100, bundled)
    assert bundle.forecast(ask("status?")).p50 == pytest.approx(700, rel=0.15)


def test_a_trained_bundle_is_reproducible_and_can_be_saved_and_built_on(bundled, adapted, tmp_path):
    row = ask("Run birch on paper")
    adapted.save(tmp_path)
    loaded = Bundle.load(tmp_path)

    assert loaded.forecast(row) == adapted.forecast(row) == train(traffic(300, seed=0), bundled).forecast(row)
    assert scores(train(traffic(100, seed=6), loaded)).tau > 0.65


def test_too_few_finished_replies_are_refused(bundled):
    examples = traffic(9, seed=0) + [row._replace(cut_short=True) for row in traffic(50, seed=1)]
    with pytest.raises(TrainingError, match="needs 10 replies that ran to their end; got 9"):
        train(examples, bundled)


def test_an_export_that_differs_from_its_source_is_refused(bundled, monkeypatch):
    export = fit.export

    def export_to_the_wrong_outputs(stage, prior):
        return export(replace(stage, figure_offsets=stage.figure_offsets[::-1]), prior)

    monkeypatch.setattr(fit, "export", export_to_the_wrong_outputs)
    with pytest.raises(TrainingError, match="differs from its source"):
        train(traffic(100, seed=0), bundled)
