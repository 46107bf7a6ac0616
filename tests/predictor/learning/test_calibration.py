import json
import math
import random

import pytest

from predictor import Forecast
from predictor.features import extract_features
from predictor.learning.calibration import MOST_ACCOUNTS, MOST_CELLS, Calibration
from predictor.learning.kinds import Kind
from predictor.learning.observations import Ending
from tests.support.traffic import about, prompt, requests

SIGMA = 0.5
RAW = Forecast(100 * math.exp(-1.28 * SIGMA), 100, 100 * math.exp(1.28 * SIGMA), 100 * math.exp(SIGMA**2 / 2))


def kind(tenant="t", template=1, model="m", options=0):
    return Kind(model, tenant, options, 10 + 2 * template, 11 + 2 * template)


def teach(calibration, of, median, count=200, sigma=SIGMA, cut=math.inf, ending=Ending.CAPPED, raw=RAW):
    chance = random.Random(1)
    for _ in range(count):
        tokens = chance.lognormvariate(math.log(median), sigma)
        calibration.learn(of, raw, min(tokens, cut), ending if tokens >= cut else Ending.FINISHED)
    return calibration


def median(calibration, of):
    return calibration.apply(of, RAW).answer.p50


def test_with_nothing_learned_a_forecast_is_unchanged():
    assert Calibration().apply(kind(), RAW) == (RAW, RAW)


@pytest.mark.parametrize("truth", [3, 100, 300, 5000])
def test_it_finds_the_median_and_the_mean(truth):
    answer = teach(Calibration(), kind(), truth).apply(kind(), RAW).answer
    assert answer.p50 == pytest.approx(truth, rel=0.15)
    assert answer.mean == pytest.approx(truth * math.exp(SIGMA**2 / 2), rel=0.15)


@pytest.mark.parametrize("raw", [RAW, Forecast(100, 100, 100, 100)])
@pytest.mark.parametrize("sigma", [0.15, 0.5, 1.2])
def test_it_widens_or_narrows_the_quantiles_to_cover_four_in_five(sigma, raw):
    calibration, chance, outside = Calibration(), random.Random(2), []
    for _ in range(1500):
        tokens, answer = chance.lognormvariate(math.log(300), sigma), calibration.apply(kind(), raw).answer
        outside.append((tokens < answer.p10, tokens > answer.p90))
        calibration.learn(kind(), raw, tokens, Ending.FINISHED)
    assert [sum(side) / 1200 for side in zip(*outside[300:], strict=True)] == pytest.approx(
        [0.1, 0.1], abs=0.03
    )


def test_one_answer_moves_it_only_part_of_the_way():
    assert 100 < median(teach(Calibration(), kind(), 1000, count=1, sigma=0), kind()) < 400


def test_it_follows_a_change():
    calibration = teach(teach(Calibration(), kind(), 100, count=2000), kind(), 400, count=100)
    assert median(calibration, kind()) == pytest.approx(400, rel=0.2)


def test_newcomers_inherit_from_their_model_and_no_other():
    calibration = teach(Calibration(), kind(), 300)
    assert median(calibration, kind("new", 2)) == pytest.approx(300, rel=0.15)
    assert median(calibration, kind(model="other")) == 100


def test_templates_are_told_apart_even_if_only_their_tail_is_steady():
    calibration = Calibration()
    for nonce in range(100, 300):
        for tail, tokens in ((1, 20), (2, 700)):
            calibration.learn(Kind("m", "t", 0, 1000 * tail + nonce, tail), RAW, tokens, Ending.FINISHED)
    assert [median(calibration, Kind("m", "t", 0, 9, tail)) for tail in (1, 2)] == pytest.approx(
        [20, 700], rel=0.15
    )


def test_a_flood_leaves_other_tenants_their_forecasts():
    calibration = Calibration()
    for tenant in "abcd":
        teach(calibration, kind(tenant), 300, count=30)
    before = median(calibration, kind("a"))
    teach(calibration, kind("flood"), 3, count=10_000)
    assert median(calibration, kind("a")) == pytest.approx(before, rel=0.03)
    assert median(calibration, kind("new")) > 90  # one vote in five, for all its requests


def test_invented_names_are_bounded_and_evict_only_each_other():
    calibration = teach(Calibration(), kind(), 300)
    before = median(calibration, kind())
    for number in range(5000):
        calibration.learn(kind(f"t{number}", model=f"m{number}"), RAW, 5, Ending.FINISHED)
        calibration.learn(kind(template=number + 2, options=number + 10**6), RAW, 5, Ending.FINISHED)
    assert len(calibration._votes) <= len(calibration._accounts) <= MOST_ACCOUNTS
    assert len(calibration._accounts["m", "t"].cells) <= MOST_CELLS
    assert median(calibration, kind()) == pytest.approx(before, rel=0.03)


@pytest.mark.parametrize("ending", [Ending.CAPPED, Ending.HUNG_UP])
def test_a_cut_off_answer_is_a_lower_bound(ending):
    def learned(truth, cut):
        return median(teach(Calibration(), kind(), truth, 600, cut=cut, ending=ending), kind())

    assert learned(5000, cut=10) == 100  # nearly any answer would have passed 10
    assert learned(5000, cut=400) > 400
    assert learned(300, cut=280) == pytest.approx(300, rel=0.2)


def test_a_client_that_hangs_up_teaches_how_long_it_holds_a_slot():
    autocomplete, chat = kind(options=1), kind(template=2)
    calibration = teach(Calibration(), autocomplete, 5000, count=20, cut=12, ending=Ending.HUNG_UP)
    answer, held = calibration.apply(autocomplete, RAW)
    assert answer == RAW
    assert held == pytest.approx([12] * 4, rel=0.05)
    assert calibration.apply(chat, RAW).held == RAW


def test_it_is_stored_without_the_templates_of_few_requests():
    calibration = teach(teach(Calibration(), kind(), 300), kind(template=500), 20, count=1)
    rows = json.loads(json.dumps(calibration.to_rows()))
    assert [key for key, _ in rows[0][3]] == list(kind()[2:5])
    assert Calibration.from_rows(rows).apply(kind(), RAW).answer == pytest.approx(
        calibration.apply(kind(), RAW).answer, rel=0.03
    )


@pytest.mark.parametrize(
    "raw", [Forecast(0, 0, 0, 0), Forecast(9, 5, 1, 0), Forecast(0, 1e300, 1e308, 1e308)]
)
def test_odd_forecasts_and_lengths_give_ordered_finite_figures(raw):
    calibration, chance = Calibration(), random.Random(0)
    for _ in range(500):
        calibration.learn(kind(), raw, chance.choice([1, 10**12]), chance.choice(list(Ending)))
    for p10, p50, p90, mean in calibration.apply(kind(), raw):
        assert 0 <= p10 <= p50 <= p90 < math.inf and 0 <= mean < math.inf


def test_a_save_redoes_only_the_accounts_that_changed():
    calibration = teach(teach(Calibration(), kind("idle"), 300), kind("busy"), 300)
    idle, busy = calibration.to_rows()
    busy_as_saved = json.dumps(busy)
    rows = teach(calibration, kind("busy"), 30).to_rows()

    assert rows[0] is idle
    assert json.dumps(busy) == busy_as_saved  # another thread may still be writing it
    assert median(Calibration.from_rows(rows), kind("busy")) == pytest.approx(
        median(calibration, kind("busy")), rel=0.01
    )


def test_a_run_gets_a_correction_of_its_own_and_old_runs_are_dropped():
    calibration, (terse, wordy) = Calibration(), (kind()._replace(run=run) for run in (1, 2))
    for _ in range(40):
        calibration.learn(terse, RAW, 30, Ending.FINISHED)
        calibration.learn(wordy, RAW, 300, Ending.FINISHED)
    assert median(calibration, wordy) > 3 * median(calibration, terse)
    for run in range(3, 3 + MOST_CELLS):
        calibration.learn(kind()._replace(run=run), RAW, 100, Ending.FINISHED)
    assert median(calibration, wordy) == median(calibration, terse)


def ngrams(text):
    return extract_features(prompt(text)).ngrams


def test_words_are_learned_for_one_tenant_alone():
    def gap(of):
        zebra, quokka = (
            calibration.apply(of, RAW, ngrams(about(each))).answer.p50 for each in ("zebra", "quokka")
        )
        return zebra / quokka

    calibration = teach(Calibration(), kind("other"), 100)
    for text, tokens in requests(200):
        calibration.learn(kind(), RAW, tokens, Ending.FINISHED, ngrams(text))
    assert gap(kind()) > 5
    assert gap(kind("other")) == 1


def test_the_level_does_not_hide_in_the_words():
    calibration = Calibration()
    for tokens in [100] * 10 + [1000] * 60:
        calibration.learn(kind(), RAW, tokens, Ending.FINISHED, ngrams(about("zebra")))
    assert median(Calibration.from_rows(calibration.to_rows()), kind()) == pytest.approx(1000, rel=0.2)


def test_merging_keeps_the_better_informed_of_each_cell():
    ours = teach(teach(Calibration(), kind(template=1), 20, count=100), kind(template=2), 9000, count=2)
    theirs = teach(teach(Calibration(), kind(template=1), 9000, count=2), kind(template=2), 700, count=90)
    (row,), _ = theirs.take_news(), ours.take_news()
    ours.merge(row)
    assert [median(ours, kind(template=each)) for each in (1, 2)] == pytest.approx([20, 700], rel=0.4)
    assert theirs.take_news() == ours.take_news() == []  # or replicas would echo each other for ever


def test_replicas_that_take_turns_learn_as_well_as_one():
    chance, one, other, covered = random.Random(1), Calibration(), Calibration(), []
    for truth in [100] * 500 + [125] * 2000:
        tokens, answer = chance.lognormvariate(math.log(truth), SIGMA), one.apply(kind(), RAW).answer
        covered.append(answer.p10 <= tokens <= answer.p90)
        one.learn(kind(), RAW, tokens, Ending.FINISHED)
        other.merge(*one.take_news())
        one, other = other, one
    assert sum(covered[-1000:]) == pytest.approx(800, abs=30)
    assert (answer.p50, answer.mean) == pytest.approx((125, 1.25 * RAW.mean), rel=0.12)


@pytest.mark.parametrize(("place", "figure"), [(0, "nan"), (1, 1e308), (4, -4), (6, 1e300), (8, "inf")])
def test_a_row_out_of_range_is_refused_and_spoils_nothing(place, figure):
    calibration = teach(Calibration(), kind(), 300)
    rows, before = calibration.to_rows(), median(calibration, kind(tenant="newcomer"))
    (row,) = json.loads(json.dumps(rows))
    row[2][place] = figure
    with pytest.raises(ValueError, match="out of range"):
        calibration.merge(row)
    assert calibration.to_rows() == rows
    assert median(calibration, kind(tenant="newcomer")) == pytest.approx(before)
