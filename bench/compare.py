#!/usr/bin/env python3
"""Times `attn bench` and its peers on one GPU, in alternating rounds, and prints a Markdown table."""

import argparse
import functools
import math
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import workloads
from inputs import Batch, Call, Inputs
from paced import Ours
from peers import PEERS, WINDOWED
from timing import Method, Pace, alternate
from workloads import Workload

# Some peers round fp8 queries and weights to fp8.
TOLERANCE, FP8_TOLERANCE = 1e-2, 8e-2
# The workloads that are prepared together, while nothing is timed. Most decodes take 8 GiB each.
TOGETHER = 6


class Graph:
    """Calls, captured together. It keeps them, and so their inputs."""

    def __init__(self, calls: list[Callable[[], Tensor]]) -> None:
        self.calls, self.graph = calls, torch.cuda.CUDAGraph()
        for call in calls:
            call()
        with torch.cuda.graph(self.graph):
            for call in calls:
                self.out = call()
        self.out.fill_(math.nan)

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


def checked_graph(call: Call, sets: list[Inputs], method: Method) -> Graph:
    calls: list[Callable[[], Tensor]] = [functools.partial(call, inputs) for inputs in sets]
    graph = Graph(calls * math.ceil(method.least_launches / len(sets)))
    graph.replay(1)
    if not (error := sets[-1].error(graph.out)) < (FP8_TOLERANCE if sets[-1].work.fp8 else TOLERANCE):
        raise RuntimeError(f"its error is {error:.1e}")
    return graph


def prepare_peers(peers: list[str], name: str, work: Workload, method: Method) -> dict[str, Graph]:
    """The calls of those peers that can run the workload, on the same inputs."""
    batch, graphs = Batch(work), {}
    sets = [Inputs(batch) for _ in range(work.input_copies)]
    for peer in peers:
        if (work.window_left >= 0 or work.sinks) and peer not in WINDOWED:
            continue
        try:
            if call := PEERS[peer](batch):
                graphs[peer] = checked_graph(call, sets, method)
        except Exception as error:
            print(f"{peer} failed on {name}: {error!r:.200}", file=sys.stderr)
    return graphs


def compare(ours: Ours, work: Workload | None, peers: list[str], method: Method) -> float | None:
    """Prints a row of the table, and gives its ratio."""
    graphs = prepare_peers(peers, ours.name, work, method) if work else {}
    bursts = [functools.partial(graph.burst, method.gpu) for graph in graphs.values()]
    ranking = sorted(zip(alternate(ours.rounds, ours.burst, bursts), graphs, strict=True))
    us = ours.result()
    fastest, *others = [f"{peer} {time:.1f}" for time, peer in ranking] or [""]
    ratio = ranking[0][0] / us if ranking else None
    cells = ours.name, f"{us:.1f}", fastest, f"{ratio:.2f}" if ratio else "", ", ".join(others)
    print(f"| {' | '.join(cells)} |", flush=True)
    return ratio


def copy_bandwidth(method: Method) -> float:
    """The GB/s, read and written, of a kernel that streams one buffer into another."""
    source, target = torch.randn(2, 1 << 29, device="cuda")
    graph = Graph([lambda: torch.neg(source, out=target)] * method.least_launches)
    return float(2 * source.nbytes / graph.burst(method.gpu) / 1e3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attn", default="attn", help="the attn binary")
    parser.add_argument("--target", help="force this target of attn")
    parser.add_argument("--peers", nargs="+", default=["fa3_vllm"], choices=PEERS)
    parser.add_argument("--workloads", nargs="+", default=[], help="by default, all that have peers")
    parser.add_argument("--rounds", type=int, default=3, help="rounds of a memory-bound workload")
    parser.add_argument("--prefill-rounds", type=int, default=9, help="rounds of P1 to P7, which vary more")
    args = parser.parse_args()
    command = [args.attn, "bench", *(["--target", args.target] if args.target else [])]
    method, chosen = workloads.read(args.attn, args.workloads, {"main", "models", "custom"})

    print(f"{torch.cuda.get_device_name()}: copies at {copy_bandwidth(method):.0f} GB/s\n")
    print("| Workload | attn, µs | Fastest peer, µs | Ratio | Other peers, µs |")
    print("| --- | --: | --- | --: | --- |")
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        for first in range(0, len(chosen), TOGETHER):
            started = [
                (Ours(command, name, args.prefill_rounds if "P" in name else args.rounds, Path(folder)), work)
                for name, work in chosen[first : first + TOGETHER]
            ]
            for ours, _ in started:
                ours.wait()
            for ours, work in started:
                ratios.append(compare(ours, work, args.peers, method))
                torch.cuda.empty_cache()
    if any(ratios):
        print(f"\nThe geometric mean of the ratios is {statistics.geometric_mean(filter(None, ratios)):.3f}.")


if __name__ == "__main__":
    main()
