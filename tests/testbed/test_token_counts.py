import pytest

from testbed.token_counts import faults, from_records, from_report


def report(*answers, errored=(), incomplete=()):
    requests = {
        "successful": [{"prompt_tokens": prompt, "output_tokens": output} for prompt, output in answers],
        "errored": [{"info": {"error": error}} for error in errored],
        "incomplete": [{"info": {"error": error}} for error in incomplete],
    }
    return from_report({"benchmarks": [{"requests": requests}]})


def record(prompt, output, outcome="completed", status=200):
    return {"outcome": outcome, "status": status, "prompt_tokens": prompt, "output_tokens": output}


DIRECT = report((40, 5), (50, 9))


def test_the_same_answers_in_another_order_agree():
    views = {"direct": DIRECT, "records": from_records([record(50, 9), record(40, 5)])}
    assert list(faults(views, requests=2)) == []


@pytest.mark.parametrize(
    ("other", "fault"),
    [
        (report((40, 5)), "1 of 2 requests were answered"),
        (report((40, 6), (50, 8)), "are not in direct"),
        (report((41, 5), (50, 9)), "are not in direct"),
        (report((None, 5), (50, 9)), "no token count"),
        (report((40, 5), (50, 9), errored=["reset"]), "1 failed, the first with 'reset'"),
        (report((40, 5), (50, 9), incomplete=[None]), "'incomplete'"),
        (from_records([record(40, 5), record(50, 9, "backend_error", 500)]), "backend_error, status 500"),
    ],
)
def test_each_difference_is_a_fault(other, fault):
    assert any(fault in each for each in faults({"direct": DIRECT, "other": other}, requests=2))
