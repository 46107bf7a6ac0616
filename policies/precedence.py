"""Which jobs go before which, whatever their keys. The smaller rank goes first.

An operator's promotion comes first, then a class that has earned its floor, then the classes from the
highest to the lowest. The queues, the picker, preemption and replicas' bids all rank jobs here.
"""

import math

from policies.job import CLASS_RANK, Job

PROMOTED, ON_FLOOR = -math.inf, -1.0


def rank(job: Job, *, by_class: bool = True, on_floor: bool = False) -> float:
    if job.state.goes_next:
        return PROMOTED
    if on_floor:
        return ON_FLOOR
    return CLASS_RANK[job.service_class] if by_class else 0.0
