"""Whose a request is, and its class. The head often settles both, so a refusal need not wait for the body."""

from policies.admission.quotas import holders_with_class
from sidecar.clients.base import Asked
from sidecar.clients.recognition import Program, recognise, unknown_program
from sidecar.proxy.authentication import Authenticator
from sidecar.proxy.classifier import Classifier
from sidecar.proxy.holders import holders_of
from sidecar.proxy.request import Request


class Identity:
    """Writes what it finds into the request."""

    __slots__ = ("_authenticator", "_classifier", "_program", "_request", "caller", "is_settled")

    def __init__(self, request: Request, authenticator: Authenticator, classifier: Classifier) -> None:
        """Raises HttpError."""
        exchange = request.exchange
        self._request, self._authenticator, self._classifier = request, authenticator, classifier
        self.caller = caller = authenticator.admit(exchange.head, exchange.peer, request.route)
        self._program = unknown_program(exchange.head)
        request.job.holders = holders_of(authenticator, caller, exchange.peer)
        request.job.service_class, request.local_address = caller.service_class, caller.local_address
        self._name_tenant()
        has_its_name = self._program is not None or not caller.local_address
        self.is_settled = has_its_name and self._classify(None) and not caller.unnamed_delegate

    def read_body(self, asked: Asked) -> Program:
        request, job = self._request, self._request.job
        self._program = program = self._program or recognise(asked)
        if self.caller.unnamed_delegate:
            self.caller = self._authenticator.named_by_body(self.caller, asked.body)
            job.holders = holders_of(self._authenticator, self.caller, request.exchange.peer)
        self._name_tenant()
        if not self.is_settled:
            self._classify(asked)
            request.body.count_against(holders_with_class(job))
        return program

    def _name_tenant(self) -> None:
        request, job, caller = self._request, self._request.job, self.caller
        if self._program:
            request.program = self._program.name
            caller.name_program(request.program)
        job.tenant, job.tenant_name, job.quota = caller.tenant, caller.name, caller.quota
        request.owner = caller.owner

    def _classify(self, asked: Asked | None) -> bool:
        request = self._request
        if classified := self._classifier.classify(request.exchange, self.caller, self._program, asked):
            request.job.service_class, request.rule = classified
        return classified is not None
