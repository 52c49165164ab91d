#!/usr/bin/env python3
"""Times `attn bench --device cpu` and PyTorch on equal threads, in alternating rounds."""

import argparse
import functools
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import report
import workloads
from paced import Ours
from timing import Pace, alternate
from workloads import Workload

# OpenMP's threads spin for up to 0.2 s after their last work.
REST_S = 0.3


def burst(pace: Pace, call: Callable[[], object]) -> float:
    """The µs that one call takes."""

    def once() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return 1e6 * pace.burst(lambda count: [once() for _ in range(count)])


def pytorch_calls(work: Workload) -> list[Callable[[], object]]:
    """Its grouped form, and for a decode also that with each group's heads as queries. Keys are in order."""
    requests, q_len, kv_heads, size = len(work.q_lens), work.q_lens[0], work.kv_heads, work.size
    q = torch.randn(requests, work.heads, q_len, size).bfloat16()
    k, v = torch.randn(2, requests, kv_heads, work.kv_lens[0], size).bfloat16()
    # Its fast kernel needs values of the keys' size, so in MLA the whole keys stand in.
    v = k if work.mla else v
    attend = torch.nn.functional.scaled_dot_product_attention
    folded = functools.partial(attend, q.view(requests, kv_heads, -1, size), k, v)
    grouped = functools.partial(attend, q, k, v, is_causal=q_len > 1, enable_gqa=True)
    return [grouped] if q_len > 1 else [grouped, folded]


def compare(ours: Ours, work: Workload, pace: Pace) -> tuple[float, float]:
    """Our µs, and those of PyTorch's faster form."""

    def our_turn() -> None:
        time.sleep(REST_S)
        ours.burst()

    calls = pytorch_calls(work)
    ours.wait()
    [theirs] = alternate(ours.rounds, our_turn, [lambda: min(burst(pace, call) for call in calls)])
    return ours.result(), theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attn", default="attn", help="the attn binary")
    parser.add_argument("--target", help="force this instruction set on attn")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--workloads", nargs="+", default=[], help="by default, all that suit both sides")
    parser.add_argument("--json", type=Path, help="also write the results, which report.py reads")
    args = parser.parse_args()
    method, chosen = workloads.read(args.attn, args.workloads, {"cpu"})
    if others := [name for name, work in chosen if name in args.workloads and not work]:
        parser.error(f"{others[0]} is not a workload for the CPU that PyTorch can run")
    command = [args.attn, "bench", "--device", "cpu", *(["--target", args.target] if args.target else [])]
    torch.set_num_threads(args.threads)
    os.environ["RAYON_NUM_THREADS"] = str(args.threads)

    data = torch.randn(1 << 27)
    bandwidth = data.nbytes / burst(method.cpu, data.sum) / 1e3
    device = f"{torch.backends.cpu.get_cpu_capability()}, PyTorch {torch.__version__}, {args.threads} threads"
    print(f"{device}: reads at {bandwidth:.1f} GB/s\n\n{report.HEADING}")
    rows: list[report.Row] = []
    with tempfile.TemporaryDirectory() as folder:
        for name, work in chosen:
            if not work:
                continue
            us, theirs = compare(Ours(command, name, args.rounds, Path(folder)), work, method.cpu)
            rows.append(report.row(name, args.rounds, us, {"pytorch": theirs}))
            print(report.line(rows[-1]), flush=True)
    if args.json:
        args.json.write_text(json.dumps({"device": device, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
