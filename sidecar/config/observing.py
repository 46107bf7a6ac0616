"""What `observe_only` does to the other settings."""

import sys

from policies.config import Routing, SplitMode
from sidecar.config.settings import Settings

_NO_LIMITS = {
    "max_running": None,
    "max_queue_share": 1.0,
    "requests_per_minute": None,
    "tokens_per_minute": None,
}


def in_force(settings: Settings) -> Settings:
    """As the proxy applies them. `simulate` and `doctor` go by what is written, to show what it would do."""
    if not settings.observe_only:
        return settings
    # No backend is ever full, so the one that is expected to finish first would be given everything.
    routing = Routing.LEAST_REQUESTS if settings.routing is Routing.EXPECTED_FINISH else settings.routing
    return settings.model_copy(
        update={
            "preempt": "off",
            "routing": routing,
            "backends": [each.model_copy(update={"priority": "none"}) for each in settings.backends],
            "tenants": [each.model_copy(update=_NO_LIMITS) for each in settings.tenants],
            "other_tenants": settings.other_tenants.model_copy(update=_NO_LIMITS),
            "queue": settings.queue.model_copy(update={"max_bytes": sys.maxsize}),
            # A split request may have to wait for the prefill pool.
            "disaggregation": settings.disaggregation.model_copy(update={"mode": SplitMode.NEVER}),
        }
    )
