"""Who is asking: by key, by a trusted header, or else by address and program."""

import functools
import hashlib
import random
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from policies.job import CLASS_RANK, Quota, ServiceClass
from sidecar.clients.base import Person
from sidecar.clients.recognition import person_in
from sidecar.config import Settings
from sidecar.http.messages import HttpError, RequestHead
from sidecar.http.origin import is_loopback
from sidecar.protocols import Json, Route
from sidecar.protocols.routes import is_plain
from sidecar.proxy.credentials import Credentials
from sidecar.proxy.isolation import MAX_NAME_CHARS, Isolation, digest, named_user

_NOBODY = Person("")
_is_local = functools.lru_cache(is_loopback)
_USABLE_ID = re.compile(r"[\x20-\x7e]{1,200}")


@dataclass(slots=True)  # not frozen, which is several times slower to make
class Caller:
    tenant: str
    quota: Quota
    service_class: ServiceClass
    owner: str  # who may look its requests up: for a delegate's people, the delegate
    admin: bool
    delegate: str | None = None  # the tenant whose key it came with, if that key named another
    unnamed_delegate: bool = False  # the body may yet name the tenant
    keyed: bool = False  # tenants are kept apart
    allowed_routes: Sequence[str] = ()
    cache_group: str | None = None
    has_own_class: bool = False  # the operator has set it
    name: str = ""  # for people to read, if `tenant` is not
    local_address: str = ""  # of a caller on this machine that nothing names, whose programs are tenants

    def name_program(self, program: str) -> None:
        """A local caller is made anew for each request, so it may be changed."""
        if self.local_address and program:
            self.tenant, self.name = f"{program}@{self.local_address}", program

    def is_granted(self, head: RequestHead) -> bool:
        """Whether the operator has opened this route to it, whatever the route does."""
        if self.admin:
            return True
        route = f"{head.method.decode()} {head.path}"
        return is_plain(head.path) and any(fnmatchcase(route, each) for each in self.allowed_routes)

    @property
    def cache_scope(self) -> str:
        """Callers with the same one share cached prompts."""
        return digest(self.cache_group) if self.cache_group else digest(self.delegate or "", self.tenant)

    @property
    def owner_mark(self) -> str:
        """Kept with an object that it makes: its key's tenant, then whomever a delegate's header named."""
        return f"{digest(self.delegate)}.{digest(self.tenant)}" if self.delegate else digest(self.tenant)

    def may_reach(self, owner_mark: str) -> bool:
        """An object with no mark is for admins. A delegate that names nobody speaks for all of its people."""
        if not (self.keyed and owner_mark):
            return self.admin
        return self.owner_mark.startswith(owner_mark) or owner_mark.startswith(self.owner_mark)

    def isolation(self, path: str, route: Route) -> Isolation | None:
        if not self.keyed:
            return None
        return Isolation(
            path,
            self.admin,
            route.takes_json,
            self.owner_mark,
            self.cache_scope,
            self.unnamed_delegate and not self.cache_group,
        )


# A browser's question about CORS carries no key.
_PREFLIGHT = Caller("", Quota(), ServiceClass.STANDARD, "", admin=False)


class Authenticator:
    def configure(self, settings: Settings) -> None:
        self._keys = {
            key.digest(): (each.name, key.delegate) for each in settings.tenants for key in each.keys
        }
        self.keyed = bool(self._keys)
        self._tenants = {
            each.name: Caller(
                each.name,
                each.quota(),
                each.service_class,
                owner=each.name,
                admin=each.admin or not self.keyed,
                keyed=self.keyed,
                allowed_routes=each.allowed_routes,
                cache_group=each.cache_group,
                has_own_class=each.sets_class,
            )
            for each in settings.tenants
        }
        tokens = [settings.admin_token.get_secret_value().encode()] if settings.admin_token else []
        self._credentials = Credentials({*self._keys, *(hashlib.sha256(each).digest() for each in tokens)})
        self._other = settings.other_tenants.quota(), settings.other_tenants.service_class
        self._others_have_a_class = settings.other_tenants.sets_class
        self._parts_programs = self._other[0] == Quota()  # or each would get the limits of an address
        self._anonymous = settings.anonymous
        self._tenant_headers = _field_names(settings.identity.tenant_headers)
        self._session_headers = _field_names(settings.identity.session_headers)

    def admit(self, head: RequestHead, peer: str, route: Route) -> Caller:
        """Takes our keys out of the request. Raises HttpError 401 or 403."""
        caller = _PREFLIGHT if head.is_preflight else self.identify(head, peer)
        if self.keyed:
            self._credentials.strip(head)
        if not caller.admin:  # SGLang can be told to take a body's fields from these
            head.headers = [each for each in head.headers if not each[0].lower().startswith(b"x-override-")]
        if not (route.for_tenants or head.is_preflight or caller.is_granted(head)):
            raise HttpError(
                403,
                "this route needs the key of an admin tenant, or an entry in this tenant's allowed_routes",
            )
        return caller

    def identify(self, head: RequestHead, peer: str) -> Caller:
        """Raises HttpError 401."""
        if not self.keyed:
            return self._believed(self._person(head), peer)
        for key in _offered_keys(head):
            # Only hashes are compared, so the time that this takes says nothing about any key.
            if found := self._keys.get(hashlib.sha256(key).digest()):
                caller = self._tenants[found[0]]
                return self._delegated(caller, self._person(head)) if found[1] else caller
        if self._anonymous is None:
            raise HttpError(
                401, "the API key is missing or unknown; send it as a bearer token or as x-api-key"
            )
        return replace(self._tenants[self._anonymous], owner=f"{self._anonymous} {peer}")

    def lists(self, tenant: str) -> bool:
        return tenant in self._tenants

    def quota_of(self, tenant: str) -> Quota:
        return listed.quota if (listed := self._tenants.get(tenant)) else self._other[0]

    def named_by_body(self, caller: Caller, body: Json) -> Caller:
        """For an `unnamed_delegate`."""
        return self._delegated(caller, Person(named_user(body)))

    def session_name(self, head: RequestHead) -> str | None:
        return _first_value(head, self._session_headers)

    def _person(self, head: RequestHead) -> Person:
        for header in self._tenant_headers:
            if head.fields.get(header):
                return Person(*(each[:MAX_NAME_CHARS] for each in person_in(head, header)))
        return _NOBODY

    def _believed(self, person: Person, peer: str) -> Caller:
        tenant = person.id or peer
        if listed := self._tenants.get(tenant):
            return replace(listed, name=person.name) if person.name else listed
        return Caller(
            tenant,
            *self._other,
            owner=tenant,
            admin=True,
            has_own_class=self._others_have_a_class,
            name=person.name,
            local_address=peer if self._parts_programs and not person.id and _is_local(peer) else "",
        )

    def _delegated(self, delegate: Caller, person: Person) -> Caller:
        """A listed tenant keeps its terms; anyone else gets the delegate's. Neither gains class or rights."""
        if not person.id:
            return replace(delegate, unnamed_delegate=True)
        listed = self._tenants.get(person.id, delegate)
        service_class = lower_of(listed.service_class, delegate.service_class)
        return replace(
            delegate,
            tenant=person.id,
            name=person.name,
            quota=listed.quota,
            service_class=service_class,
            delegate=delegate.tenant,
            unnamed_delegate=False,
        )


def lower_of(one: ServiceClass, other: ServiceClass) -> ServiceClass:
    return one if CLASS_RANK[one] > CLASS_RANK[other] else other


def request_id(head: RequestHead) -> str:
    given = head.text(b"x-request-id")
    return given if given and _USABLE_ID.fullmatch(given) else random.randbytes(12).hex()


def _offered_keys(head: RequestHead) -> tuple[bytes, bytes]:
    scheme, _, token = head.fields.get(b"authorization", b"").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b"", head.fields.get(b"x-api-key", b"").strip()


def _field_names(names: Iterable[str]) -> list[bytes]:
    return [name.lower().encode() for name in names]


def _first_value(head: RequestHead, names: list[bytes]) -> str:
    for name in names:
        if head.fields.get(name):
            return head.text(name)[:MAX_NAME_CHARS]
    return ""
