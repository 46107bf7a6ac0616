import numpy as np

from predictor.features import extract_features
from predictor.learning.kinds import kind_of
from predictor.learning.observations import Ending, Observation
from predictor.learning.retraining import retrain
from tests.support.traffic import about, prompt, requests


def observed(pairs):
    return [
        Observation(
            at, kind_of(prompt(text), "t"), extract_features(prompt(text)), None, tokens, Ending.FINISHED
        )
        for at, (text, tokens) in enumerate(pairs)
    ]


def buckets(text):
    return set(np.frombuffer(extract_features(prompt(text)).ngrams, "<i4").tolist())


def test_it_learns_common_words_and_keeps_no_trace_of_rare_ones(bundled):
    secret = about("zebra", "xylophagous")
    verdict, candidate, _ = retrain(bundled, bundled, [observed([(secret, 9000)] * 20 + list(requests(280)))])
    assert verdict.promoted
    assert candidate.predict(prompt(about("zebra"))).p50 > 5 * candidate.predict(prompt(about("quokka"))).p50

    table = candidate.lookups[-1].ngrams
    secret_rows = table[list(buckets(secret) - buckets(about("zebra")))]
    unseen_rows = table[list(buckets(about("zebra", "wombat")) - buckets(about("zebra")))]
    assert len(secret_rows) and (secret_rows == unseen_rows[0]).all()


def test_a_rule_that_newer_traffic_breaks_is_not_promoted(bundled):
    reversed_rule = [(text, 27_000 // tokens) for text, tokens in requests(60, seed=1)]
    verdict, _, _ = retrain(bundled, bundled, [observed([*requests(240), *reversed_rule])])
    assert (verdict.promoted, verdict.scored) == (False, 60)


def test_one_prompt_sent_over_and_over_still_trains(bundled):
    _, candidate, _ = retrain(bundled, bundled, [observed([("ping", 2)] * 200)])
    assert candidate.predict(prompt("ping")).p50 < 5
