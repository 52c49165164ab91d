"""A peer's calls as a CUDA graph."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from timing import Pace


class Graph:
    """Calls, captured together. It keeps them, and so their inputs."""

    def __init__(self, calls: list[Callable[[], Tensor]]) -> None:
        self.calls, self.graph = calls, torch.cuda.CUDAGraph()
        for call in calls:
            call()
        with torch.cuda.graph(self.graph):
            for call in calls:
                self.out = call()
        self.out.fill_(math.nan if self.out.is_floating_point() else -1)

    def replay(self, count: int) -> list[float]:
        """The seconds of each of so many replays, after one that is not timed."""
        marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        self.graph.replay()
        for start, end in marks:
            start.record()
            self.graph.replay()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in marks]

    def burst(self, pace: Pace) -> float:
        """The µs that one call takes."""
        return 1e6 * pace.burst(self.replay) / len(self.calls)
