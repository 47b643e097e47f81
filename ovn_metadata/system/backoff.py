"""The growing pause between tries of something that keeps failing."""

from __future__ import annotations

import random
from dataclasses import dataclass


@dataclass
class Backoff:
    first_s: float
    longest_s: float
    factor: float = 2
    jitter: float = 0  # the share of each pause that is left to chance, so that hosts spread out
    failures: int = 0

    def next_s(self) -> float:
        """Count a failure, and return the pause before the next try."""
        pause_s = min(self.first_s * self.factor ** min(self.failures, 64), self.longest_s)
        self.failures += 1
        return pause_s * (1 - self.jitter * random.random())

    def reset(self) -> None:
        self.failures = 0
