#!/usr/bin/env python3
"""Times `attn bench` and its peers on one GPU, workload by workload, and prints a Markdown table."""

import argparse
import functools
import json
import math
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from peers import PEERS
from torch import Tensor
from workloads import WORKLOADS, Batch, Inputs

# The method, which `attn bench` shares.
ROTATED_BYTES, LEAST_LAUNCHES, BURST_US, REST_S = 512 << 20, 4, 60e3, 0.1
# Some peers round fp8 queries and weights to fp8.
TOLERANCE, FP8_TOLERANCE = 1e-2, 8e-2


def time_calls(calls: list[Callable[[], Tensor]], bursts: int) -> tuple[float, Tensor]:
    """The µs that a call takes when all are replayed as one graph, and the last call's output."""
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            out = call()
    out.fill_(math.nan)

    def replay(count: int) -> float:
        marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        graph.replay()
        for start, end in marks:
            start.record()
            graph.replay()
            end.record()
        torch.cuda.synchronize()
        return statistics.median(1e3 * start.elapsed_time(end) for start, end in marks)

    count, medians = min(max(int(BURST_US / replay(1)), 7), 100), []
    for _ in range(bursts):
        time.sleep(REST_S)
        medians.append(replay(count))
    return statistics.median(medians) / len(calls), out


def time_peer(peer: str, name: str, bursts: int) -> float | None:
    work = WORKLOADS.get(name)
    if work is None or (call := PEERS[peer](batch := Batch(work))) is None:
        return None
    sets = [Inputs(batch) for _ in range(math.ceil(ROTATED_BYTES / work.input_bytes))]
    calls: list[Callable[[], Tensor]] = [functools.partial(call, inputs) for inputs in sets]
    us, out = time_calls(calls * math.ceil(LEAST_LAUNCHES / len(sets)), bursts)
    if not (error := sets[-1].error(out)) < (FP8_TOLERANCE if work.fp8 else TOLERANCE):
        raise SystemExit(f"{peer} is wrong on {name}: error {error:.1e}")
    return us


def time_ours(command: list[str], name: str, bursts: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        options = ["--workloads", name, "--rounds", str(bursts), "--json", str(results)]
        subprocess.run([*command, *options], check=True, stdout=subprocess.DEVNULL)
        return {row["workload"]: row["us"] for row in json.loads(results.read_text())}


def copy_bandwidth(bursts: int) -> float:
    """The GB/s, read and written, of a kernel that streams one buffer into another."""
    source, target = torch.randn(2, 1 << 29, device="cuda")
    us, _ = time_calls([lambda: torch.neg(source, out=target)] * LEAST_LAUNCHES, bursts)
    return 2 * source.nbytes / us / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attn", default="attn", help="the attn binary")
    parser.add_argument("--target", help="force this target of attn")
    parser.add_argument("--peers", nargs="+", default=["fa3_vllm"], choices=PEERS)
    parser.add_argument("--workloads", nargs="+", default=[*WORKLOADS, "R1", "W1"])
    parser.add_argument("--bursts", type=int, default=5, help="bursts to take the median of")
    args = parser.parse_args()
    command = [args.attn, "bench", *(["--target", args.target] if args.target else [])]

    print(f"{torch.cuda.get_device_name()}: copies at {copy_bandwidth(args.bursts):.0f} GB/s\n")
    print("| Workload | attn, µs |" + "".join(f" {peer}, µs | Ratio |" for peer in args.peers))
    print("| --- | --: |" + " --: | --: |" * len(args.peers))
    for name in args.workloads:
        for variant, ours in time_ours(command, name, args.bursts).items():
            theirs = [time_peer(peer, variant, args.bursts) for peer in args.peers]
            cells = "".join(f" {us:.1f} | {us / ours:.2f} |" if us else " | |" for us in theirs)
            print(f"| {variant} | {ours:.1f} |{cells}", flush=True)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
