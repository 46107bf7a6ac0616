from predictor.learning.kinds import Kind
from predictor.learning.observations import LONGEST_KEPT_NS, MOST_TENANTS, Ending, Observation, Observations


def observed(tenants, capacity):
    observations = Observations(capacity)
    for at_ns, tenant in enumerate(tenants):
        observations.add(Observation(at_ns, Kind("m", tenant, 0, 0, 0), None, None, 1, Ending.FINISHED))
    return observations


def test_a_flood_pushes_out_only_its_own_oldest():
    quiet, flood = observed(["quiet"] * 30 + ["flood"] * 5000, 100).shares()
    assert [each.at_ns for each in quiet] == list(range(30))
    assert 65 <= len(flood) <= 70 and flood[-1].at_ns == 5029


def test_invented_tenants_have_one_share_between_them():
    observations = observed(["quiet"] * 30 + [f"t{number}" for number in range(5000)], 1000)
    shares = observations.shares()
    assert (len(shares), len(shares[0])) == (MOST_TENANTS + 1, 30)
    assert len(observations) == sum(map(len, shares)) <= 1000


def test_old_observations_expire():
    observations = observed(["left"] * 3 + ["stays"] * 3, 100)
    observations.expire(LONGEST_KEPT_NS + 4)
    assert ([[each.at_ns for each in share] for share in observations.shares()], len(observations)) == (
        [[4, 5]],
        2,
    )
