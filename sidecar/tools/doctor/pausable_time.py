"""How much of a running Headway's backend time could be paused, and why the rest could not."""

import contextlib
from collections.abc import Collection

import httpx
from prometheus_client.parser import text_string_to_metric_families

from sidecar.admin.pausable import pausable_view
from sidecar.config import Settings
from sidecar.engines.base import Engine
from sidecar.protocols.unpausable import Unpausable
from sidecar.tools.doctor.finding import Finding, Level
from sidecar.tools.doctor.proxy import get_local

_LISTED_SHARE, _WARNED_SHARE = 0.01, 0.1
_NO_FAULT = (Unpausable.OFF, Unpausable.OPTED_OUT, Unpausable.UNCHECKED)


async def examine_pausable_time(settings: Settings, engines: Collection[Engine]) -> list[Finding]:
    view = pausable_view(await _backend_seconds(settings))
    if not view["backend_s"]:
        return []
    found = (
        f"of {view['backend_s']:,.0f} s of backend time, {view['pausable_share']:.0%} was pausable, "
        f"{view['unpausable_share']:.0%} was not, and {view['unchecked_share']:.0%} was not checked"
    )
    findings = [Finding(Level.OK, "pausable time", found)]
    engines_advice = {
        Unpausable.CONTEXT: {engine.context_advice for engine in engines},
        Unpausable.TEMPLATE: {engine.template_advice for engine in engines},
    }
    for obstacle in view["obstacles"]:
        reason, share = obstacle["reason"], obstacle["share"]
        if share >= _LISTED_SHARE:
            level = Level.WARNING if share >= _WARNED_SHARE and reason not in _NO_FAULT else Level.OK
            advice = " ".join(sorted(engines_advice.get(reason, ()))).strip() or obstacle["advice"]
            found = f"{share:.0%} of backend time. {obstacle['why']}"
            findings.append(Finding(level, f"pausable time: {reason}", found, advice))
    return findings


async def _backend_seconds(settings: Settings) -> dict[Unpausable | None, float]:
    """From its metrics, which unlike its API need no token."""
    with contextlib.suppress(httpx.HTTPError, ValueError):
        families = text_string_to_metric_families((await get_local(settings.admin_listen, "/metrics")).text)
        return {
            None if (label := sample.labels["pausable"]) == "yes" else Unpausable(label): sample.value
            for family in families
            for sample in family.samples
            if sample.name == "headway_backend_seconds_total"
        }
    return {}
