"""Which jobs hold a backend's slots, and how many it has."""

from collections.abc import Iterator

from policies.endpoints.batching.batch import Batch
from policies.endpoints.capacity import Capacity
from policies.job import Job
from policies.queue_key import QueueKey


class Slots:
    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.batch: Batch | None = None  # finds the limit, on an engine that batches
        self.divisor = 1  # the replicas that divide the slots, while they cannot hear from one another
        self.running: dict[QueueKey, dict[Job, None]] = {}  # by model queue
        self.used = 0  # with the prompts that it is reading for other backends

    def limit(self, queue_key: QueueKey) -> int:
        capacity = self.capacity
        limit = self.batch.limit if self.batch else capacity.slots_by_queue.get(queue_key, capacity.slots)
        return -(-limit // self.divisor)

    def free(self, queue_key: QueueKey) -> int:
        used = len(self.running.get(queue_key, ())) if self.capacity.per_model else self.used
        return self.limit(queue_key) - used

    def holders(self, queue_key: QueueKey) -> Iterator[Job]:
        """The running jobs that hold slots which this model queue could use."""
        for other, jobs in self.running.items():
            if other == queue_key or not self.capacity.per_model:
                yield from jobs

    def take(self, job: Job) -> None:
        self.running.setdefault(job.queue_key, {})[job] = None
        self.used += 1

    def give_back(self, job: Job) -> None:
        del self.running[job.queue_key][job]
        self.used -= 1
        if not self.running[job.queue_key]:
            del self.running[job.queue_key]
