from policies.endpoints.prefixes import PrefixIndex
from policies.job import Job


def job(*blocks):
    return Job(id="", arrival_s=0, prompt_tokens=100 * len(blocks) + 7, blocks=blocks, block_tokens=100)


def test_only_a_leading_run_of_blocks_counts():
    index = PrefixIndex()
    index.use(job(1, 2, 3))
    assert [index.cached_tokens(each) for each in (job(1, 2, 3, 4), job(1, 9), job(9), job())] == [
        300,
        100,
        0,
        0,
    ]


def test_the_end_of_the_oldest_prefix_is_forgotten_first():
    index = PrefixIndex()
    index.max_tokens = 500
    index.use(job(1, 2, 3))
    index.use(job(4, 5, 6))
    assert (index.cached_tokens(job(1, 2, 3)), index.cached_tokens(job(4, 5, 6))) == (200, 300)
