"""Reads a server's `/metrics`."""

from collections.abc import Mapping

import httpx
from prometheus_client.parser import text_string_to_metric_families


def sample_values(url: str, name: str, labels: Mapping[str, str]) -> list[float]:
    text = httpx.get(f"{url}/metrics", trust_env=False).raise_for_status().text
    return [
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]
