"""Reads a few numbers from an engine's Prometheus page.

The page is mostly histograms and is read several times a second, so only the wanted lines are parsed.
"""

import asyncio
import re
from collections.abc import Iterable
from itertools import islice

import httpx
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from sidecar.http.client import describe_failure

MAX_PAGE_BYTES = 4 * 2**20
_MAX_PICKED_BYTES = 2**18
_MAX_VALUE = 2**63
_BREAKDOWN = r'[^\n]*[{,]priority="-?\d'  # SGLang gives a total, and then the same again by priority


class BadMetrics(Exception):
    """The message continues "its metrics ...", and is the same for as long as the fault is."""


class MetricsParser:
    """Finds whole names, spelt `prefix:name` or `prefix_name`."""

    def __init__(self, prefix: str, names: Iterable[str]) -> None:
        self._skipped_chars = len(prefix) + 1
        name = f"{prefix}[:_](?:{'|'.join(names)})"
        self._line = re.compile(rf"\n({name}(?!{_BREAKDOWN})[{{ \t][^\n]*)".encode())

    def samples(self, page: bytes, most: int | None = None) -> dict[str, list[Sample]]:
        """By name, without the prefix; from the first `most` lines found. Raises BadMetrics."""
        picked = b"\n".join(found[1] for found in islice(self._line.finditer(b"\n" + page), most))
        if picked and not page.endswith((b"\n", b"# EOF")):
            raise BadMetrics("are cut short")
        if len(picked) > _MAX_PICKED_BYTES:
            raise BadMetrics("are too large")
        try:
            families = list(text_string_to_metric_families(picked.decode(errors="replace")))
        except (ValueError, IndexError, OverflowError):
            raise BadMetrics("are garbled") from None
        found: dict[str, dict[frozenset[tuple[str, str]], Sample]] = {}
        for sample in (sample for family in families for sample in family.samples):
            name = sample.name[self._skipped_chars :]
            if not 0 <= sample.value < _MAX_VALUE:  # false of NaN too
                raise BadMetrics(f"give an impossible {name}")
            found.setdefault(name, {})[frozenset(sample.labels.items())] = sample  # once, however spelt
        return {name: list(series.values()) for name, series in found.items()}


def total_of(values: Iterable[float], what: str) -> int:
    """Raises BadMetrics. Series that are each in range may still add up to too much."""
    if (total := round(sum(values))) >= _MAX_VALUE:
        raise BadMetrics(f"give an impossible {what}")
    return total


async def fetch_page(http: httpx.AsyncClient, timeout_s: float) -> bytes:
    """Raises BadMetrics."""
    page = bytearray()
    try:
        async with (
            asyncio.timeout(timeout_s),
            http.stream("GET", "/metrics", headers={"Accept-Encoding": "identity"}) as response,
        ):
            async for chunk in response.aiter_bytes():
                page += chunk
                if len(page) > MAX_PAGE_BYTES:
                    raise BadMetrics("are too large")
    except (TimeoutError, httpx.TimeoutException):
        raise BadMetrics(f"take over {timeout_s:g} s to read") from None
    except httpx.HTTPError as error:
        raise BadMetrics(f"cannot be read ({describe_failure(error)})") from None
    if not response.is_success:
        raise BadMetrics(f"are missing (/metrics answers {response.status_code})")
    return bytes(page)


class Freshness:
    """An answer moves an engine's token counters. If they stay still long after one, the page is frozen."""

    def __init__(self, stale_after_s: float) -> None:
        self._stale_after_s = stale_after_s
        self._reading: object = None
        self._answers = 0
        self._owed_since_s: float | None = None

    def is_stale(self, reading: object, answers: int, now_s: float) -> bool:
        if reading != self._reading:
            self._reading, self._answers, self._owed_since_s = reading, answers, None
        # An answer can reach us after the page has counted it. So the first to arrive prove nothing.
        elif self._owed_since_s is None:
            if answers != self._answers:
                self._answers, self._owed_since_s = answers, now_s
        elif now_s < self._owed_since_s + self._stale_after_s:
            self._answers = answers
        else:
            return answers != self._answers
        return False
