"""An answer's thinking and text, and the two ways in which a resumed attempt's must be changed."""

from typing import NamedTuple


class Words(NamedTuple):
    thinking: str = ""
    text: str = ""

    @property
    def latest(self) -> str:
        return self.text or self.thinking

    def with_latest(self, latest: str) -> "Words":
        return Words(self.thinking, latest) if self.text else Words(latest)

    def trimmed(self) -> "Words":
        """Whitespace that ends a prompt is tokenised differently from the same whitespace in an answer."""
        text = self.text.rstrip()
        return Words(self.thinking if text else self.thinking.rstrip(), text)


class Repeat:
    """Drops whitespace that the client has, and that a resumed attempt is likely to write again."""

    def __init__(self, whitespace: str = "") -> None:
        self._left = whitespace

    def drop(self, written: str) -> str:
        while written and self._left.startswith(written[0]):
            written, self._left = written[1:], self._left[1:]
        if written and self._left:  # it went another way, and the client already has a gap between the words
            written, self._left = written.lstrip(" "), ""
        return written


class OpenThinking:
    """For an engine that takes resumed thinking for text: all is thinking until the closing tag."""

    def __init__(self, closing_tag: str) -> None:
        self._tag = closing_tag
        self._held = ""  # may be the start of the tag
        self._is_closed = self._text_began = False

    def split(self, written: str, *, is_last: bool) -> Words:
        thinking = ""
        if not self._is_closed:
            thinking, tag, written = (self._held + written).partition(self._tag)
            self._is_closed = bool(tag)
            held = 0 if tag or is_last else overlap(thinking, self._tag)
            thinking, self._held = thinking[: len(thinking) - held], thinking[len(thinking) - held :]
        text = written if self._text_began else written.lstrip()
        self._text_began |= bool(text)
        return Words(thinking, text)


def overlap(text: str, marker: str) -> int:
    """The length of the longest start of `marker` that `text` ends with."""
    return next(
        (size for size in range(min(len(marker), len(text)), 0, -1) if text.endswith(marker[:size])), 0
    )
