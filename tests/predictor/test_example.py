import pytest

from predictor.example import Example, balance
from predictor.features import Features


def distinct(count):
    return [Example(Features(str(number).encode(), b"", ""), 10) for number in range(count)]


def total_weight(sources):
    return sum(example.weight for example in balance(sources))


def test_a_repeated_prompt_counts_for_little_and_a_runs_steps_for_much():
    assert total_weight({"a": distinct(1) * 50}) < 3
    assert 25 < total_weight({"a": [step._replace(group="run") for step in distinct(50)]}) < 50


def test_a_lone_source_keeps_its_whole_weight():
    assert total_weight({"a": distinct(3000)}) == pytest.approx(3000)


def test_a_huge_source_does_not_drown_the_others():
    assert total_weight({"a": distinct(100), "b": distinct(100), "huge": distinct(30_000)}) < 5000
