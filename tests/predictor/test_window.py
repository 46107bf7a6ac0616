import struct

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from predictor import window as w

TEXT = st.text(st.sampled_from("ab Zé1 2\n?яю中文🙂\t\0") | st.characters(), max_size=700)


def reference_buckets(window):
    """The definition, one byte at a time, as a kernel would compute it."""
    salt_at = [salt for salt, size in zip(w.FIELD_SALTS, w.FIELD_BYTES, strict=True) for _ in range(size)]
    starts = [at for at in range(len(window)) if at == 0 or not w.JOINS[window[at]] & w.KINDS[window[at - 1]]]
    hashes, stem_before = [], 0
    for start, end in zip(starts, [*starts[1:], len(window)], strict=True):
        value = (
            int.from_bytes(bytes(w.FOLDS[byte] for byte in window[start:end][:8]), "little") + salt_at[start]
        )
        hashes += [value * w.WORD, value * w.STEM, value * w.PAIR + stem_before]
        stem_before = value * w.STEM
    return sorted({value % 2**64 >> 64 - w.BUCKET_BITS for value in hashes})


def buckets(ask, system=""):
    return set(np.frombuffer(w.hash_ngrams(w.build_window(ask, system, "", "")), "<i4").tolist())


@settings(deadline=None)
@given(TEXT, TEXT, TEXT, TEXT)
def test_hashes_and_counts_follow_their_byte_by_byte_definition(ask, system, previous, answer):
    window = w.build_window(ask, system, previous, answer)
    expected = reference_buckets(window)

    assert len(window) == w.WINDOW_BYTES
    assert w.hash_ngrams(window) == struct.pack(f"<{len(expected)}i", *expected)
    in_classes = [
        sum(byte in members for byte in window[: w.FIELD_BYTES[0]]) for members in w.BYTE_CLASSES.values()
    ]
    assert w.count_bytes(window) == [*in_classes, w.FIELD_BYTES[0] - sum(in_classes)]


def test_case_spacing_and_the_choice_of_digits_do_not_matter():
    assert buckets("ПРИВЕТ   World 42") == buckets("привет world 17")


def test_each_chinese_character_is_a_word():
    assert len(buckets("一二三四") - buckets("")) == 4 * 3 + 1  # three buckets each, and a new closing pair


def test_the_same_words_differ_between_fields():
    assert not (buckets("be brief") - buckets("")) & buckets("", system="be brief")


def test_a_long_text_keeps_both_ends_and_not_its_middle():
    filler = "lorem ipsum " * 500
    assert buckets(f"start {filler}one {filler}end") == buckets(f"start {filler}two {filler}end")
    assert buckets(f"start {filler}end") not in (buckets(f"begin {filler}end"), buckets(f"start {filler}fin"))
