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


_UNIT_TOKENS = {
    **_each("word palabra mots wörter parole palavra", 1.4),
    **_each("token", 1.0),
    **_each("character символ знаков", 0.27),
    **_each("sentence frase phrase sätze предложени 句", 28),
    **_each("line строк 行", 13),
    **_each("paragraph párrafo абзац 段", 110),
    **_each("page страниц 页", 500),
    **_each("слов", 1.8),
    **_each("字 文字 词 단어", 0.75),
}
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
    **_each("twenty", 20),
    **_each("fifty", 50),
}
_MULTIPLIERS = {"十": 10, "hundred": 100, "百": 100, "thousand": 1e3, "k": 1e3, "千": 1e3, "万": 1e4}
_MOST_TOKENS = 100_000.0
_MOST_UNITS_READ = 6  # bounds the work on a text that is full of them
_LOOK_BACK_CHARS = 24


def _any_of(words: list[str]) -> str:
    return "|".join(sorted(words, key=len, reverse=True))


# Units are rare and numbers are not, so find a unit first and then look back for its number.
_SPACED_UNITS = [unit for unit in _UNIT_TOKENS if unit < "\u3000"]
_SPACED_UNIT = re.compile(rf" ({_any_of(_SPACED_UNITS)})(?![a-rt-z])")
_CJK_UNIT = re.compile(f"({_any_of([unit for unit in _UNIT_TOKENS if unit not in _SPACED_UNITS])})")
_NUMBER_AT_END = re.compile(
    rf"(?<![a-zа-я0-9第])(?:([0-9]{{1,3}}(?:[,. ][0-9]{{3}})|[0-9]{{1,6}})|({_any_of(list(_NUMBER_WORDS))}))"
    rf" ?({_any_of(list(_MULTIPLIERS))})?(?:\+|个|多| short| brief| long| full| more| concise)?$"
)
_AT_MOST = re.compile("under|within|most|less|fewer|max|up to|exceed|no more|не более|до |不超|以内|以下")
_AT_LEAST = re.compile("least|min|over|more than|не менее|минимум|不少|至少|以上")
_YES_OR_NO = ("yes or no", "true or false", "да или нет")
_ITEMS = re.compile(
    r"(?:list|give|me|write|name|top|generate|create|suggest|provide|make|with|напиши|придумай) "
    r"([0-9]{1,3}|two|three|four|five|six|seven|eight|nine|ten|twenty|fifty) "
)
_ITEMS_WITHIN_CHARS = 120


def find_stated_length(text: str) -> StatedLength:
    """The longest length stated in a lower-case text."""
    text = text.replace("-", " ")
    tokens, bound = 0.0, 0
    units = list(_SPACED_UNIT.finditer(text))
    if not text.isascii():
        units += _CJK_UNIT.finditer(text)
    if len(units) > _MOST_UNITS_READ:
        del units[_MOST_UNITS_READ // 2 : -_MOST_UNITS_READ // 2]
    for unit in units:
        number = _NUMBER_AT_END.search(text, max(0, unit.start() - _LOOK_BACK_CHARS), unit.start())
        # 一段 and 一行 are nearly always "a piece of", and no length.
        if number is None or (number[2] == "一" and unit[1] in "段行"):
            continue
        stated = _value(number[1] or number[2]) * _MULTIPLIERS.get(number[3], 1) * _UNIT_TOKENS[unit[1]]
        if stated > tokens:
            around = text[max(0, number.start() - 16) : unit.end() + 10]
            tokens, bound = stated, -1 if _AT_MOST.search(around) else 1 if _AT_LEAST.search(around) else 0
    if not tokens and any(phrase in text for phrase in _YES_OR_NO):
        tokens, bound = _UNIT_TOKENS["word"], 1
    items = _ITEMS.search(text, 0, _ITEMS_WITHIN_CHARS)
    return StatedLength(min(tokens, _MOST_TOKENS), bound, _value(items[1]) if items else 0.0)


def _value(number: str) -> float:
    return _NUMBER_WORDS.get(number) or float("".join(filter(str.isdigit, number)))
