"""How often the fleet looks at its backends, and how long it waits. Tests shorten these; users cannot."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class FleetTimings:
    healthy_probe_s: float = 5.0  # between probes of a backend
    unhealthy_probe_s: float = 0.5
    detection_s: float = 1.0  # before a server that is there gets requests, although its first check goes on
    max_detection_rest_s: float = 60.0  # between tries to identify it
    probe_lead_s: float = 0.25  # the head start of a probe that must not meet an answer
    slot_probe_s: float = 3.0  # before a probe for one more slot is taken to have found none
    busy_scrape_s: float = 0.25  # between scrapes of a working engine's metrics
    steady_metrics_s: float = 30.0  # an outage is over once the metrics have been good for this long
    first_ejection_s: float = 10.0
    min_silence_s: float = 30.0  # before a backend that produces nothing is taken to hang
    refresh_s: float = 5.0  # between look-ups of a DNS name
    first_watch_retry_s: float = 0.25  # of the Kubernetes API
    max_watch_retry_s: float = 5.0
    adapter_retry_s: float = 30.0
    first_listing_s: float = 10.0  # for a list of models that a client asked for
    other_listings_s: float = 1.0  # once the first has come
