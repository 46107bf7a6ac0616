"""A class's floor: the share of backend time that higher classes cannot take from it.

A class earns time while it waits and others run, and goes first once that covers its next job. It pays only
for a job that passes a higher class. Any other start shows that it is not starved, and clears its account.
"""

from dataclasses import dataclass


@dataclass(slots=True)
class FloorAccount:
    balance_s: float = 0.0

    def covers(self, size_s: float) -> bool:
        return self.balance_s > size_s

    def earn(self, others_s: float, floor: float) -> None:
        self.balance_s += others_s * floor / (1 - floor)

    def started(self, size_s: float, *, passed: bool) -> None:
        self.balance_s = self.balance_s - size_s if passed else 0.0

    def corrected(self, extra_s: float, *, passed: bool) -> None:
        if passed:
            self.balance_s -= extra_s
