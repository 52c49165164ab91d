#!/usr/bin/env python3
"""Times `attn bench` and its peers on one GPU, in alternating rounds, and prints a Markdown table."""

import argparse
import functools
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from paced import Ours
from peers import PEERS, WINDOWED
from workloads import WORKLOADS, Batch, Call, Inputs, find

# The method, which `attn bench` shares.
ROTATED_BYTES, LEAST_LAUNCHES, BURST_US, REST_S = 512 << 20, 4, 60e3, 0.1
LEAST_DECODE_SETS, MOST_DECODE_QUERIES = 8, 16
# Some peers round fp8 queries and weights to fp8.
TOLERANCE, FP8_TOLERANCE = 1e-2, 8e-2
# The workloads that are prepared together, while nothing is timed. Most decodes take 8 GiB each.
GROUP = 6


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

    def replay(self, count: int) -> float:
        marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        self.graph.replay()
        for start, end in marks:
            start.record()
            self.graph.replay()
            end.record()
        torch.cuda.synchronize()
        return float(statistics.median(1e3 * start.elapsed_time(end) for start, end in marks))

    def burst(self) -> float:
        """The µs that one call takes."""
        count = min(max(int(BURST_US / self.replay(1)), 7), 100)
        time.sleep(REST_S)
        return self.replay(count) / len(self.calls)


def checked_graph(call: Call, sets: list[Inputs]) -> Graph:
    calls: list[Callable[[], Tensor]] = [functools.partial(call, inputs) for inputs in sets]
    graph = Graph(calls * math.ceil(LEAST_LAUNCHES / len(sets)))
    graph.replay(1)
    if not (error := sets[-1].error(graph.out)) < (FP8_TOLERANCE if sets[-1].work.fp8 else TOLERANCE):
        raise RuntimeError(f"its error is {error:.1e}")
    return graph


def prepare_peers(peers: list[str], name: str) -> dict[str, Graph]:
    """The calls of those peers that can run the workload, on the same inputs."""
    if (work := find(name)) is None:
        return {}
    batch, graphs = Batch(work), {}
    least_sets = LEAST_DECODE_SETS if max(work.q_lens) <= MOST_DECODE_QUERIES else 1
    sets = [Inputs(batch) for _ in range(max(math.ceil(ROTATED_BYTES / work.input_bytes), least_sets))]
    for peer in peers:
        if (work.window_left >= 0 or work.sinks) and peer not in WINDOWED:
            continue
        try:
            if call := PEERS[peer](batch):
                graphs[peer] = checked_graph(call, sets)
        except Exception as error:
            print(f"{peer} failed on {name}: {error!r:.200}", file=sys.stderr)
    return graphs


def compare(ours: Ours, peers: list[str]) -> float | None:
    """Prints a row of the table, and gives its ratio."""
    graphs = prepare_peers(peers, ours.name)
    times: dict[str, list[float]] = {peer: [] for peer in graphs}
    for _ in range(ours.rounds):
        ours.burst()
        for peer, graph in graphs.items():
            times[peer].append(graph.burst())
    us, ranking = ours.result(), sorted((statistics.median(times[peer]), peer) for peer in graphs)
    fastest, *others = [f"{peer} {time:.1f}" for time, peer in ranking] or [""]
    ratio = ranking[0][0] / us if ranking else None
    cells = ours.name, f"{us:.1f}", fastest, f"{ratio:.2f}" if ratio else "", ", ".join(others)
    print(f"| {' | '.join(cells)} |", flush=True)
    return ratio


def copy_bandwidth() -> float:
    """The GB/s, read and written, of a kernel that streams one buffer into another."""
    source, target = torch.randn(2, 1 << 29, device="cuda")
    graph = Graph([lambda: torch.neg(source, out=target)] * LEAST_LAUNCHES)
    return float(2 * source.nbytes / graph.burst() / 1e3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attn", default="attn", help="the attn binary")
    parser.add_argument("--target", help="force this target of attn")
    parser.add_argument("--peers", nargs="+", default=["fa3_vllm"], choices=PEERS)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), help="full names, such as W1-fp8")
    parser.add_argument("--rounds", type=int, default=3, help="rounds of a memory-bound workload")
    parser.add_argument("--prefill-rounds", type=int, default=9, help="rounds of P1 to P7, which vary more")
    args = parser.parse_args()
    command = [args.attn, "bench", *(["--target", args.target] if args.target else [])]

    print(f"{torch.cuda.get_device_name()}: copies at {copy_bandwidth():.0f} GB/s\n")
    print("| Workload | attn, µs | Fastest peer, µs | Ratio | Other peers, µs |")
    print("| --- | --: | --- | --: | --- |")
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        for first in range(0, len(args.workloads), GROUP):
            group = [
                Ours(command, name, args.prefill_rounds if "P" in name else args.rounds, Path(folder))
                for name in args.workloads[first : first + GROUP]
            ]
            for ours in group:
                ours.wait()
            for ours in group:
                ratios.append(compare(ours, args.peers))
                torch.cuda.empty_cache()
    if any(ratios):
        print(f"\nThe geometric mean of the ratios is {statistics.geometric_mean(filter(None, ratios)):.3f}.")


if __name__ == "__main__":
    main()
