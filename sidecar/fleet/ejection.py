"""Which backends may be ejected. A request that fails everywhere must not take the fleet with it."""

from collections.abc import Collection

from sidecar.engines.model_list import full_name
from sidecar.fleet.backend import Backend


def review(backends: Collection[Backend], now_s: float) -> list[Backend]:
    """Ejects and readmits, and returns the backends that it changed."""
    changed = []
    for backend in backends:
        outlier_detector = backend.outlier_detector
        if outlier_detector.ejection:
            if backend.is_up and not _substitutes(backend, backends):
                outlier_detector.readmit()
                changed.append(backend)
        elif outlier_detector.reason_to_eject() and _may_eject(backend, backends):
            outlier_detector.eject(now_s)
            changed.append(backend)
    return changed


def _may_eject(backend: Backend, backends: Collection[Backend]) -> bool:
    ejected = sum(each.outlier_detector.ejection is not None for each in backends)
    # Where the others fail too, the fault is more likely the request's.
    return ejected < len(backends) / 2 and any(
        not each.outlier_detector.strikes for each in _substitutes(backend, backends)
    )


def _substitutes(backend: Backend, backends: Collection[Backend]) -> list[Backend]:
    fit = (each for each in backends if each is not backend and each.can_answer and not each.draining)
    return [each for each in fit if _may_share_a_model(each, backend)]


def _may_share_a_model(one: Backend, other: Backend) -> bool:
    ones, others = set(map(full_name, one.engine.models())), set(map(full_name, other.engine.models()))
    return not (ones and others and ones.isdisjoint(others))
