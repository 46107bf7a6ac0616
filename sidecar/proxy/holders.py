"""Whose share of the connections, the bodies' memory and the queue a request counts against.

First comes what a caller cannot make up: its key's tenant, or else its address. A name only divides that.
"""

from policies.shares import Holder, Holders
from sidecar.connections import by_address
from sidecar.http.messages import HttpError, RequestHead
from sidecar.proxy.authentication import Authenticator, Caller


def holders_of(authenticator: Authenticator, caller: Caller, peer: str) -> Holders:
    weight = caller.quota.weight
    if caller.delegate:
        delegate = Holder(caller.delegate, authenticator.quota_of(caller.delegate).weight)
        return delegate, Holder(caller.tenant, weight)
    if not authenticator.lists(caller.tenant):
        return *by_address(peer, weight), Holder(caller.owner)
    return Holder(caller.tenant, weight), Holder(caller.owner)  # anonymous callers differ by address


def identify_holders(authenticator: Authenticator, head: RequestHead, peer: str) -> Holders | None:
    """None if the request lacks the key that it needs."""
    try:
        return holders_of(authenticator, authenticator.identify(head, peer), peer)
    except HttpError:
        return None
