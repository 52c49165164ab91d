"""Times a peer as `attn bench` times itself."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Pace:
    warm_up_s: float
    rest_s: float
    burst_s: float
    least_samples: int
    most_samples: int

    def burst(self, sample: Callable[[int], list[float]]) -> float:
        """The median of a burst. `sample` gives the seconds of each of so many samples."""
        warm = time.perf_counter() + self.warm_up_s
        [seconds] = sample(1)
        while time.perf_counter() < warm:
            [seconds] = sample(1)
        count = min(max(int(self.burst_s / seconds), self.least_samples), self.most_samples)
        time.sleep(self.rest_s)
        return statistics.median(sample(count))


@dataclass(frozen=True)
class Method:
    gpu: Pace
    cpu: Pace
    least_launches: int


def alternate(rounds: int, ours: Callable[[], None], peers: Sequence[Callable[[], float]]) -> list[float]:
    """The median burst of each peer. Each round starts with one of ours, which keeps its own time."""
    times = []
    for _ in range(rounds):
        ours()
        times.append([burst() for burst in peers])
    return [statistics.median(own) for own in zip(*times, strict=True)]
