import pytest

from policies.queue_key import QueueKey


@pytest.mark.parametrize(
    ("key", "text"),
    [
        (QueueKey(), ""),
        (QueueKey("qwen3:8b"), "qwen3:8b"),
        (QueueKey("qwen3:8b", '{"num_ctx":8192}'), 'qwen3:8b {"num_ctx":8192}'),
    ],
)
def test_its_text_in_redis_is_the_first_releases(key, text):
    assert (str(key), QueueKey.parse(text)) == (text, key)
