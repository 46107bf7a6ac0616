"""Every scheduling decision. No I/O, clock or threads: the time is always an argument."""

from policies.job import Job, ServiceClass
from policies.ordering import Policy

__all__ = ["Job", "Policy", "ServiceClass"]
