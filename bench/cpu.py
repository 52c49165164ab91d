#!/usr/bin/env python3
"""Times `attn bench --device cpu` and PyTorch on equal threads, in alternating rounds."""

import argparse
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from paced import Ours

# (requests, queries, keys, heads, KV heads, head size, value size). PyTorch gets contiguous K and V.
SHAPES = {
    "C1": (16, 1, 4096, 32, 8, 128, 128),
    "C2": (1, 1, 32768, 32, 8, 128, 128),
    "C3": (16, 1, 4096, 16, 1, 576, 512),
    "C4": (1, 2048, 2048, 32, 8, 128, 128),
}
# A burst is as `attn bench` makes it: untimed calls for so long, then so many timed ones.
WARM_UP_S = 0.05
CALLS = 3
# OpenMP's threads spin for up to 0.2 s after their last work.
REST_S = 0.3


def burst(call: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        call()
        return 1e6 * (time.perf_counter() - start)

    warm = time.perf_counter() + WARM_UP_S
    while time.perf_counter() < warm:
        call()
    return statistics.median(once() for _ in range(CALLS))


def pytorch_calls(name: str) -> list[Callable[[], object]]:
    """Its grouped form, and for a decode also that with each group's heads as queries."""
    requests, q_len, kv_len, heads, kv_heads, size, value_size = SHAPES[name]
    q = torch.randn(requests, heads, q_len, size).bfloat16()
    k, v = torch.randn(2, requests, kv_heads, kv_len, size).bfloat16()
    # Its fast kernel needs values of the keys' size, so in MLA the whole keys stand in.
    v = v if size == value_size else k
    attend = torch.nn.functional.scaled_dot_product_attention
    folded = functools.partial(attend, q.view(requests, kv_heads, -1, size), k, v)
    grouped = functools.partial(attend, q, k, v, is_causal=q_len > 1, enable_gqa=True)
    return [grouped] if q_len > 1 else [grouped, folded]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attn", default="attn", help="the attn binary")
    parser.add_argument("--target", help="force this instruction set on attn")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--workloads", nargs="+", default=list(SHAPES), choices=SHAPES)
    args = parser.parse_args()
    command = [args.attn, "bench", "--device", "cpu", *(["--target", args.target] if args.target else [])]
    torch.set_num_threads(args.threads)
    os.environ["RAYON_NUM_THREADS"] = str(args.threads)

    data = torch.randn(1 << 27)
    bandwidth = data.nbytes / burst(data.sum) / 1e3
    print(f"PyTorch {torch.__version__}, {args.threads} threads: reads at {bandwidth:.1f} GB/s")
    print("\n| Workload | attn, ms | PyTorch, ms | Ratio |\n| --- | --: | --: | --: |")
    with tempfile.TemporaryDirectory() as folder:
        for name in args.workloads:
            ours = Ours(command, name, args.rounds, Path(folder))
            calls = pytorch_calls(name)
            ours.wait()
            rounds = []
            for _ in range(args.rounds):
                time.sleep(REST_S)
                ours.burst()
                rounds.append(min(map(burst, calls)))
            us, theirs = ours.result(), statistics.median(rounds)
            print(f"| {name} | {us / 1e3:.1f} | {theirs / 1e3:.1f} | {theirs / us:.2f} |", flush=True)


if __name__ == "__main__":
    main()
