from policies.endpoints.batching.concurrency_limit import ConcurrencyLimit


def serve(concurrency_limit, max_running, start_s, seconds):
    """An engine with endless demand before it. Returns the limit at each reading."""
    limits = []
    for step in range(seconds * 4):
        running = min(concurrency_limit.limit, max_running)
        concurrency_limit.read(
            running, concurrency_limit.limit - running, start_s + step / 4, full=True, counted=True
        )
        limits.append(concurrency_limit.limit)
    return limits


def test_it_settles_on_the_ceiling_and_tests_it_ever_more_rarely():
    limits = serve(ConcurrencyLimit(256), 16, 0, 600)
    assert min(limits) == 16
    assert max(limits[4:]) == 18
    assert sum(limit != 16 for limit in limits[400:]) <= 8


def test_a_ceiling_that_was_only_a_long_prefill_is_soon_gone():
    concurrency_limit = ConcurrencyLimit(256)
    serve(concurrency_limit, 3, 0, 1)
    assert concurrency_limit.limit == 3
    assert serve(concurrency_limit, 512, 1, 10)[-1] >= 512


def test_waiting_below_a_recent_peak_is_no_ceiling():
    concurrency_limit = ConcurrencyLimit(256)
    concurrency_limit.read(100, 0, 0, full=False)
    serve(concurrency_limit, 40, 1, 10)
    assert concurrency_limit.limit == 256


def test_a_large_engine_is_filled_in_a_second_and_a_usual_one_is_not_flooded():
    assert serve(ConcurrencyLimit(256), 1024, 0, 1)[:3] == [288, 576, 1152]
    assert max(serve(ConcurrencyLimit(256), 256, 0, 600)) == 288


def test_once_a_ceiling_is_found_its_tests_are_small():
    assert max(serve(ConcurrencyLimit(256), 1024, 0, 600)[8:]) == 1024 + 128
