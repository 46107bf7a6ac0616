"""Which backends may be ejected. A request that fails everywhere must not take the fleet with it."""

from collections.abc import Collection

from sidecar.backends.backend import Backend
from sidecar.backends.catalogue import full_name


def review(backends: Collection[Backend], now_s: float) -> list[Backend]:
    """Ejects and readmits, and returns the backends that it changed."""
    changed = []
    for backend in backends:
        conduct = backend.conduct
        if conduct.ejection:
            if backend.is_up and not _stand_ins(backend, backends):
                conduct.readmit()
                changed.append(backend)
        elif conduct.charge() and _may_eject(backend, backends):
            conduct.eject(now_s)
            changed.append(backend)
    return changed


def _may_eject(backend: Backend, backends: Collection[Backend]) -> bool:
    ejected = sum(each.conduct.ejection is not None for each in backends)
    # Where the others fail too, the fault is more likely the request's.
    return ejected < len(backends) / 2 and any(
        not each.conduct.strikes for each in _stand_ins(backend, backends)
    )


def _stand_ins(backend: Backend, backends: Collection[Backend]) -> list[Backend]:
    fit = (each for each in backends if each is not backend and each.can_answer and not each.draining)
    return [each for each in fit if _may_share_a_model(each, backend)]


def _may_share_a_model(one: Backend, other: Backend) -> bool:
    ones, others = set(map(full_name, one.models())), set(map(full_name, other.models()))
    return not (ones and others and ones.isdisjoint(others))
