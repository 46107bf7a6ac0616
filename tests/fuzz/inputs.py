"""Damages seeds, and cuts bytes into the pieces in which they might arrive."""

import contextlib
import itertools
import json
import random
import re
import zlib

_TOKENS = (
    *(b"\r\n", b"\n", b"\r", b"\n\n", b"\r\n\r\n", b" ", b"\t", b"\0", b"\xff", b":", b",", b"\\", b'"'),
    *(b"{", b"}", b"[", b"=", b"data:", b"error", b"chunked", b"\\ud800", "\u2028".encode()),
)
_NUMBERS = (
    b"0",
    b"-1",
    b"099",
    b"101",
    b"204",
    b"1e999",
    b"NaN",
    b"+Inf",
    b"9e18",
    *(b"9" * digits for digits in (15, 20, 400)),
)
_DEEP = "(deep)"  # stands for lists nested deeper than orjson writes, but not than it reads
_VALUES = (
    *(None, True, False, 0, -1, 1, 2, 0.5, 1e308, -1e308, 2**64 - 1, -(2**63), 10**30, _DEEP),
    *("", " ", "a b", "\n", "\ud800", "assistant", "x" * 600, [], {}, [[]], [{}], [None], [1, "a"]),
)


def pieces_of(data):
    """The same for the same bytes, so that a finding can be replayed."""
    chance = random.Random(zlib.crc32(data))
    count = min(chance.choice((1, 4, 32, 256)), len(data))
    cuts = sorted({0, len(data), *chance.sample(range(len(data)), count)})
    return [data[start:end] for start, end in itertools.pairwise(cuts)]


def mutated(data, chance):
    for _ in range(chance.choice((1, 1, 2, 4))):
        data = chance.choice((_with_odd_json, _with_odd_json, _with_odd_number, _with_odd_bytes))(
            data, chance
        )
    return data


def _with_odd_bytes(data, chance):
    start = chance.randint(0, len(data))
    end = start + chance.choice((0, 0, 1, 8, len(data)))
    line = chance.choice(data.splitlines(keepends=True) or [b""])
    return data[:start] + chance.choice((b"", chance.randbytes(1), chance.choice(_TOKENS), line)) + data[end:]


def _with_odd_number(data, chance):
    if not (numbers := list(re.finditer(rb"\d+", data))):
        return _with_odd_bytes(data, chance)
    old = chance.choice(numbers)
    return data[: old.start()] + chance.choice((*_NUMBERS, b"0" * 4400 + old[0])) + data[old.end() :]


def _with_odd_json(data, chance):
    """Damage to bytes seldom leaves valid JSON, and so seldom gets past the decoder."""
    if objects := list(re.finditer(rb"\{.*\}", data)):
        old = chance.choice(objects)
        with contextlib.suppress(ValueError, IndexError, RecursionError):
            value = json.loads(old[0])
            parent, key = chance.choice(list(places_in(value)))
            parent[key] = chance.choice(_VALUES)
            new = json.dumps(value).replace(f'"{_DEEP}"', "[" * 300 + "]" * 300)
            return data[: old.start()] + new.encode() + data[old.end() :]
    return _with_odd_bytes(data, chance)


def places_in(value, depth=0):
    if isinstance(value, dict | list) and depth < 8:
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key], depth + 1)
