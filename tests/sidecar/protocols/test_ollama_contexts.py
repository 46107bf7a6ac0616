import orjson
import pytest

from sidecar.protocols.ollama_contexts import shared_runner


def options(tokens=None, **others):
    chosen = ({"num_ctx": tokens} if tokens else {}) | others
    return orjson.dumps(chosen).decode() if chosen else ""


@pytest.mark.parametrize(
    ("asked", "in_use", "expected"),
    [
        (options(8933), {options(8938): None}, (8938, options(8938))),
        (options(8933), {options(16384): None, options(10240): None}, (10240, options(10240))),
        (options(8933), {"": 32768}, (32768, "")),
        (options(8990), {options(8938): 8938}, (10240, options(10240))),
        (options(12288), {options(10240): None}, (12288, options(12288))),
        (options(900, num_gpu=1), {options(1000, num_gpu=1): None}, (1000, options(1000, num_gpu=1))),
        (options(2000), {options(32768): 32768}, (32768, options(32768))),
        (options(2000), {options(32768): None}, None),  # nothing shows that it can be loaded
        (options(2000), {options(32768): 4096}, None),  # that was the runner before it
        (options(8938), {}, None),
        (options(8938), {options(8938): None, options(16384): None}, None),
        (options(5000), {"": 4096}, None),
        (options(5000), {"": None}, None),
        (options(33000), {options(8192): None}, None),
        (options(900, num_gpu=1), {options(1000): None, "": 4096}, None),
        (options(num_gpu=1), {options(1000, num_gpu=1): None}, None),
        (options(-1), {options(1000): None}, None),
    ],
)
def test_a_runner_is_shared_if_it_is_large_enough_and_otherwise_alike(asked, in_use, expected):
    assert shared_runner(asked, in_use) == expected


def test_a_growing_context_is_never_cut_nor_raised_by_over_a_quarter():
    for asked in range(3, 140_000, 7):
        assert (
            asked <= shared_runner(options(asked), {options(asked - 1): None}).context_tokens <= 1.25 * asked
        )
