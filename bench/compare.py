#!/usr/bin/env python3
"""Times `attn bench` and its peers on one GPU, in alternating rounds, and prints a Markdown table."""

import argparse
import functools
import json
import math
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

import report
import workloads
from graph import Graph
from inputs import Batch, Call, Inputs
from paced import Ours
from peers import PEERS, passes_options
from timing import Method, alternate
from workloads import Named, Workload

# Some peers round fp8 queries and weights to fp8.
TOLERANCE, FP8_TOLERANCE = 1e-2, 8e-2
# The device memory for those of our processes that get ready together, while nothing is timed.
READY_BYTES = 48 << 30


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
        if not passes_options(peer, work):
            continue
        try:
            if call := PEERS[peer](batch):
                graphs[peer] = checked_graph(call, sets, method)
        except Exception as error:
            print(f"{peer} failed on {name}: {error!r:.200}", file=sys.stderr)
    return graphs


def compare(builds: list[Ours], work: Workload | None, peers: list[str], method: Method) -> report.Row:
    """Times our build, any earlier one, and each peer that can make all the workload's calls."""
    ours, *earlier = builds
    calls = [prepare_peers(peers, ours.name, call, method) for call in work.for_peers()] if work else [{}]
    able = [peer for peer in peers if all(peer in graphs for graphs in calls)]

    def our_turn() -> None:
        for build in builds:
            build.burst()

    def turn_of(peer: str) -> float:
        return sum(graphs[peer].burst(method.gpu) for graphs in calls)

    times = alternate(ours.rounds, our_turn, [functools.partial(turn_of, peer) for peer in able])
    row = report.row(ours.name, ours.rounds, ours.result(), dict(zip(able, times, strict=True)))
    row["earlier_us"] = round(earlier[0].result(), 2) if earlier else None
    return row


def groups(chosen: list[Named], builds: int) -> Iterator[list[Named]]:
    """As many workloads at a time as the device has memory for."""
    group: list[Named] = []
    room = READY_BYTES
    for name, work in chosen:
        needed = builds * (work.device_bytes if work else 8 << 30)
        if group and needed > room:
            yield group
            group, room = [], READY_BYTES
        group.append((name, work))
        room -= needed
    yield group


def copy_bandwidth(method: Method) -> float:
    """The GB/s, read and written, of a kernel that streams one buffer into another."""
    source, target = torch.randn(2, 1 << 29, device="cuda")
    graph = Graph([lambda: torch.neg(source, out=target)] * method.least_launches)
    return float(2 * source.nbytes / graph.burst(method.gpu) / 1e3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attn", default="attn", help="the attn binary")
    parser.add_argument("--earlier", help="an earlier attn binary, to time beside it")
    parser.add_argument("--target", help="force this target of attn")
    parser.add_argument("--device", help="force this device of attn")
    parser.add_argument("--tuning", help="a table that attn tune wrote")
    parser.add_argument("--peers", nargs="*", default=["fa3_vllm"], choices=PEERS)
    parser.add_argument("--workloads", nargs="+", default=[], help="by default, all that have peers")
    parser.add_argument("--draw", help="take so many random steps of real models")
    parser.add_argument("--seed", default="0", help="which steps those are")
    parser.add_argument("--rounds", type=int, default=3, help="rounds of most workloads")
    parser.add_argument("--prefill-rounds", type=int, default=9, help="rounds of P1 to P7, which vary more")
    parser.add_argument("--json", type=Path, help="also write the results, which report.py reads")
    args = parser.parse_args()
    options = [f"--{name}={value}" for name in ("target", "device", "tuning") if (value := vars(args)[name])]
    commands = [[binary, "bench", *options] for binary in (args.attn, args.earlier) if binary]
    names = args.workloads + (["--draw", args.draw, "--seed", args.seed] if args.draw else [])
    method, chosen = workloads.read(args.attn, names, {"main", "models", "edges", "draws", "custom"})

    def start(name: str, folder: str) -> list[Ours]:
        rounds = args.prefill_rounds if "P" in name else args.rounds
        return [Ours(command, name, rounds, Path(folder)) for command in commands]

    rows: list[report.Row] = []
    results = {
        "device": torch.cuda.get_device_name(),
        "copy_gbs": round(copy_bandwidth(method)),
        "rows": rows,
    }
    print(f"{results['device']}: copies at {results['copy_gbs']} GB/s\n\n{report.HEADING}")
    with tempfile.TemporaryDirectory() as folder:
        for group in groups(chosen, len(commands)):
            started = [(start(name, folder), work) for name, work in group]
            for builds, _ in started:
                for build in builds:
                    build.wait()
            for builds, work in started:
                rows.append(compare(builds, work, args.peers, method))
                torch.cuda.empty_cache()
                print(report.line(rows[-1]), flush=True)
                if args.json:
                    args.json.write_text(json.dumps(results, indent=1) + "\n")
    print(report.summary(rows))


if __name__ == "__main__":
    main()
