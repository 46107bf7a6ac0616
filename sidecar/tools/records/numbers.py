"""Numbers as spreadsheets write them: 1234.5, 1,234.5, 1234,5, 1.234,5 or 1 234,5."""

import re
import unicodedata
from collections.abc import Iterable

_SPACES = " '’"  # between thousands, under either decimal mark


def _number(decimal_mark: str, separators: str) -> re.Pattern[str]:
    whole = rf"\d{{1,30}}|[1-9]\d{{0,2}}(?:[{separators}]\d{{3}}){{1,9}}"
    mark = re.escape(decimal_mark)
    return re.compile(rf"[-+]?(?:(?:{whole})(?:{mark}\d*)?|{mark}\d+)(?:[eE][-+]?\d{{1,2}})?", re.ASCII)


_THOUSANDS = {".": "," + _SPACES, ",": "." + _SPACES}
_PATTERNS = {mark: _number(mark, separators) for mark, separators in _THOUSANDS.items()}
_PLAIN = {mark: str.maketrans(mark, ".", separators) for mark, separators in _THOUSANDS.items()}


def readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that makes it a number."""
    text = unicodedata.normalize("NFKC", cell).strip()  # no-break spaces and full-width digits
    spelled = {mark: text.translate(_PLAIN[mark]) for mark, form in _PATTERNS.items() if form.fullmatch(text)}
    return {
        mark: int(plain) if plain.lstrip("+-").isdigit() else float(plain) for mark, plain in spelled.items()
    }


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks shown by cells that can be read in one way only, as 0.5 can and 1.200 cannot."""
    return {
        mark for cell in cells if not cell.isdigit() and len(found := readings(cell)) == 1 for mark in found
    }
