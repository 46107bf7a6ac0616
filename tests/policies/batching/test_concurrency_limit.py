import itertools

from policies.endpoints.batching.concurrency_limit import ConcurrencyLimit


class Engine:
    """With seats, and read four times a second."""

    def __init__(self, seats=None):
        self.limit, self._readings = ConcurrencyLimit(256, seats), itertools.count()

    def serve(self, seats, seconds, ends_per_reading=0, demand=10_000):
        """Returns the limit after each reading."""
        limits = []
        for _ in range(int(seconds * 4)):
            sent = min(self.limit.limit, demand)
            running, now_s = min(sent, seats), next(self._readings) / 4
            self.limit.read(running, sent - running, sent=sent, ended=ends_per_reading, now_s=now_s)
            limits.append(self.limit.limit)
        return limits


def test_one_request_waits_in_a_slow_engine_and_half_a_seconds_worth_in_a_quick_one():
    assert set(Engine().serve(16, 600)[40:]) == {17}
    assert set(Engine().serve(16, 600, ends_per_reading=10)[80:]) == {16 + 22}


def test_a_limit_that_was_only_a_long_prefill_is_soon_gone():
    engine = Engine()
    assert engine.serve(3, 10)[-1] == 4
    assert engine.serve(512, 2)[-1] >= 512


def test_the_seats_are_kept_for_the_next_burst():
    engine = Engine()
    engine.serve(16, 10)
    assert engine.serve(16, 60, demand=0)[-1] == 17
    assert engine.limit.seats == 16


def test_a_queue_below_the_most_that_it_has_run_says_nothing_of_its_seats():
    engine = Engine()
    engine.serve(1000, 1, demand=100)
    assert engine.serve(40, 30)[-1] == 41
    assert engine.serve(40, 1, demand=0)[-1] == 256
    assert engine.limit.seats is None


def test_remembered_seats_are_only_where_it_starts():
    more, fewer = Engine(seats=16), Engine(seats=16)
    assert more.limit.limit == 17
    assert more.serve(256, 1.5)[-1] >= 256
    assert fewer.serve(4, 10)[-1] == 5
    assert fewer.limit.seats == 4


def test_a_large_engine_is_filled_in_a_second():
    assert Engine().serve(1024, 1)[-1] >= 1024


def test_the_limit_rises_although_every_reading_catches_a_request_between_two_steps():
    limit = ConcurrencyLimit(256, seats=16)
    for reading in range(40):
        limit.read(limit.limit - 1, 1, sent=limit.limit, ended=4, now_s=reading / 4)
    assert limit.limit >= 256


def test_gauges_that_stand_still_through_a_long_step_are_no_sign_of_room():
    limit = ConcurrencyLimit(256, seats=2)
    for reading, running in enumerate((0, 0, 1, 1, 2, 2)):
        limit.read(running, 0, sent=limit.limit, ended=0, now_s=reading / 4)
    assert limit.limit == 3
