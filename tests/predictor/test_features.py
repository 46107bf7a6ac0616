import hashlib
import pickle
import struct
from collections.abc import Sequence

from predictor import Prompt, Turn
from predictor.features import COUNT_NAMES, STOP_AT_LINE, extract_features

CHAT = Prompt(
    turns=[
        Turn("system", "Answer in two sentences."),
        Turn("user", "Привет, 世界!"),
        Turn("assistant", "Hello. " * 10),
        Turn("user", "List 5 birds\nin under 100 words."),
    ],
    model="Meta/Llama-3",
    token_limit=256,
    tool_count=2,
    json_output=True,
    thinking=False,
    stop=("END", "\n"),
)


def counts(prompt):
    values = struct.unpack(f"<{len(COUNT_NAMES)}f", extract_features(prompt).counts)
    return dict(zip(COUNT_NAMES, values, strict=True))


def test_counts_say_what_the_request_says():
    expected = {
        "digits": 4,
        "lines": 1,
        "ask_first_line_chars": 12,
        "last_answer_chars": 70,
        "turns": 3,
        "stated_tokens": 140,
        "stated_bound": -1,
        "stated_items": 5,
        "system_stated_tokens": 56,
        "token_limit": 256,
        "tools": 2,
        "json_output": 1,
        "thinking": -1,
        "stop": STOP_AT_LINE,
    }
    assert {name: counts(CHAT)[name] for name in expected} == expected
    assert extract_features(CHAT).model == "llama-3"


def test_the_definition_extends_that_of_format_version_1():
    """If this fails, every stored model reads its inputs wrongly: raise FORMAT_VERSION and retrain."""
    ngrams, packed, _ = extract_features(CHAT)
    version_1 = packed[: 4 * (COUNT_NAMES.index("stop") + 1)]
    assert hashlib.sha256(ngrams + version_1).hexdigest()[:16] == "d61601c20cf59909"
    assert hashlib.sha256(ngrams + packed).hexdigest()[:16] == "7bb51a1b0a99edaf"


def test_features_are_small_and_hold_no_text():
    features = extract_features(Prompt([Turn("user", " ".join(f"secret{n:x}z" for n in range(100_000)))]))
    pickled = pickle.dumps(features)

    assert pickle.loads(pickled) == features
    assert len(pickled) < 2000
    assert b"secret" not in pickled


def test_a_long_conversation_is_read_only_at_its_ends():
    class Endless(Sequence):
        turns_read = 0

        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            picked = range(len(self))[index]
            self.turns_read += len(picked) if isinstance(index, slice) else 1
            return [Turn("user", "hi")] * len(picked) if isinstance(index, slice) else Turn("user", "hi")

    turns = Endless()
    assert counts(Prompt(turns))["turns"] == 10**6
    assert turns.turns_read < 50
