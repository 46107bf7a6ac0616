"""Finds a length that the request asks for: "in one word", "2,000 words", "300 слов", "五百字".

Any change to what this finds needs a new `FORMAT_VERSION`.
"""

import re
from typing import NamedTuple


class StatedLength(NamedTuple):
    tokens: float = 0.0  # zero if the text states none
    bound: int = 0  # -1 for "at most", 1 for "at least"
    items: float = 0.0  # the 10 of "ten ideas"


def _each(names: str, value: float) -> dict[str, float]:
    return dict.fromkeys(names.split(), value)


_ASCII_UNIT_TOKENS = {
    **_each("word palabra mots", 1.4),
    "token": 1.0,
    "character": 0.27,
    **_each("sentence frase", 28),
    "line": 13,
    "paragraph": 110,
    "page": 500,
}
_SPACED_UNIT_TOKENS = {
    **_ASCII_UNIT_TOKENS,
    **_each("wörter слов", 1.8),
    **_each("символ знаков", 0.27),
    "предложени": 28,
    "строк": 13,
    "абзац": 110,
    "страниц": 500,
}
_CJK_UNIT_TOKENS = {**_each("字 文字 词 단어", 0.75), "句": 28, "行": 13, "段": 110, "页": 500}
_NUMBER_WORDS = {
    **_each("one single один одно одним одном одну одного одной 一", 1),
    **_each("two couple два две двух двумя 二 两", 2),
    **_each("three few три трех трёх 三", 3),
    **_each("four четыре 四", 4),
    **_each("five пять пяти 五", 5),
    **_each("six 六", 6),
    **_each("seven 七", 7),
    **_each("eight 八", 8),
    **_each("nine 九", 9),
    **_each("ten десять десяти", 10),
    "twenty": 20,
    "fifty": 50,
}
_MULTIPLIERS = {"十": 10, "hundred": 100, "百": 100, "thousand": 1e3, "000": 1e3, "千": 1e3, "万": 1e4}
_ADJECTIVES = frozenset(("short", "brief", "long", "full", "more", "concise"))
_MOST_TOKENS = 100_000.0
_LOOK_BACK_CHARS = 32

# With spaces, units are rare and numbers are not, so find a unit first and then look back for its number.
_ASCII_UNIT = re.compile(f" ({'|'.join(_ASCII_UNIT_TOKENS)})(?![a-rt-z])")
_SPACED_UNIT = re.compile(f" ({'|'.join(_SPACED_UNIT_TOKENS)})(?![a-rt-z])")
_NUMERAL = re.compile(r"[(~]?([0-9]{1,3}[,.][0-9]{3}|[0-9]{1,6})(k?)\+?")
# 第三段 is "the third paragraph", and 一段 and 一行 are nearly always "a piece of".
_CJK_LENGTH = re.compile(
    r"([0-9一二两三四五六七八九](?<![第0-9].)(?<!一(?=[段行]))[0-9]{0,5})([十百千万]?)[个多 ]?"
    f"({'|'.join(_CJK_UNIT_TOKENS)})"
)
_AT_MOST = (
    "under",
    "within",
    "most",
    "less",
    "fewer",
    "max",
    "exceed",
    "no more",
    "не более",
    "不超",
    "以内",
)
_AT_LEAST = ("least", "minimum", "over", "more than", "не менее", "минимум", "不少", "至少", "以上")
_ITEMS = re.compile(
    r"\W*(?:\w+ ){0,3}?(?:list|give|me|write|name|top|generate|create|suggest|provide|напиши|придумай) "
    r"([0-9]{1,3}|two|three|four|five|six|seven|eight|nine|ten|twenty|fifty) "
)


def find_stated_length(text: str) -> StatedLength:
    """The longest length stated in a lower-case text."""
    text = text.replace("-", " ")
    is_ascii = text.isascii()
    found = [
        (_number_before(text, unit.start()) * _SPACED_UNIT_TOKENS[unit[1]], unit.end())
        for unit in (_ASCII_UNIT if is_ascii else _SPACED_UNIT).finditer(text)
    ]
    if not is_ascii:
        found += [
            (_number(match[1]) * _MULTIPLIERS.get(match[2], 1) * _CJK_UNIT_TOKENS[match[3]], match.end())
            for match in _CJK_LENGTH.finditer(text)
        ]
    tokens, end = max(found) if found else (0.0, 0)
    bound = 0
    if tokens:
        is_near = text[max(0, end - _LOOK_BACK_CHARS) : end + 10].__contains__
        bound = -1 if any(map(is_near, _AT_MOST)) else 1 if any(map(is_near, _AT_LEAST)) else 0
    elif "yes or no" in text or "true or false" in text or "да или нет" in text:
        tokens, bound = _ASCII_UNIT_TOKENS["word"], 1
    items = _ITEMS.match(text)
    return StatedLength(min(tokens, _MOST_TOKENS), bound, _number(items[1]) if items else 0.0)


def _number_before(text: str, end: int) -> float:
    words = ["", "", *text[max(0, end - _LOOK_BACK_CHARS) : end].split()]
    if words[-1] in _ADJECTIVES:
        words.pop()
    if multiplier := _MULTIPLIERS.get(words[-1]):
        return (_number(words[-2]) or 1) * multiplier
    return _number(words[-1])


def _number(word: str) -> float:
    """Zero if the word is no number."""
    if numeral := _NUMERAL.fullmatch(word):
        return float(numeral[1].replace(",", "").replace(".", "")) * (1000 if numeral[2] else 1)
    return _NUMBER_WORDS.get(word, 0)
