import itertools
import statistics

from pytest import approx

from policies.simulation import arrivals


def take(count, iterator):
    return list(itertools.islice(iterator, count))


def test_poisson_gaps_are_exponential_at_the_given_rate():
    times_s = take(20_000, arrivals.poisson(4, seed=1))
    gaps_s = [later - earlier for earlier, later in itertools.pairwise(times_s)]
    assert times_s[0] == 0
    assert (statistics.fmean(gaps_s), statistics.stdev(gaps_s)) == approx((0.25, 0.25), rel=0.03)


def test_the_seed_decides():
    assert (
        take(9, arrivals.poisson(1, 7)) == take(9, arrivals.poisson(1, 7)) != take(9, arrivals.poisson(1, 8))
    )
    members = range(20)
    assert take(9, arrivals.shuffled(members, 7)) == take(9, arrivals.shuffled(members, 7))
    assert take(9, arrivals.shuffled(members, 7)) != take(9, arrivals.shuffled(members, 8))


def test_nothing_repeats_until_everything_has_come():
    drawn = take(20, arrivals.shuffled(range(10), seed=0))
    assert sorted(drawn[:10]) == sorted(drawn[10:]) == list(range(10))
    assert take(1, arrivals.shuffled([], seed=0)) == []
