#!/usr/bin/env python3
"""Times what an eager call costs the host, through our Python package and through FlashAttention-3's."""

import statistics
import time
from collections.abc import Callable
from types import ModuleType

import fa3_fwd_interface
import torch
from vllm.vllm_flash_attn import flash_attn_interface as fa3_vllm

import attn
from attn import flash_attn_interface

ROUNDS, CALLS = 31, 100
Call = Callable[[], object]


def host_us(calls: list[Call]) -> list[float]:
    """Medians of alternating rounds, each too short to fill the stream's queue."""

    def burst(call: Call) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        return 1e6 * (time.perf_counter() - start) / CALLS

    rounds = [[burst(call) for call in calls] for _ in range(ROUNDS)]
    return [statistics.median(own) for own in zip(*rounds, strict=True)]


def cases() -> dict[str, list[Call]]:
    """Our call and theirs, on 8 requests of 64 keys. Only vLLM's build has pages."""
    q, k, v = (torch.randn(8, 64, heads, 128, dtype=torch.bfloat16) for heads in (32, 8, 8))
    packed, pages = [x.flatten(0, 1) for x in (q, k, v)], [x.view(-1, 16, 8, 128) for x in (k, v)]
    last, ones, table = q[:, -1:].contiguous(), torch.arange(9).int(), torch.arange(32).int().view(8, 4)
    rows, starts, lens = last[:, 0], 64 * ones, torch.full([8], 64).int()
    config, cache = attn.Config(q.dtype, 32, 8, 128, page_size=16, causal=True), attn.Cache(*pages)
    plan = attn.plan(config, attn.Batch(8, 1, page_table=table, key_lens=lens), "cuda")
    metadata = fa3_vllm.get_scheduler_metadata(
        8, 1, 64, 32, 8, 128, lens, cu_seqlens_q=ones, page_size=16, causal=True
    )

    def both(call: Callable[[ModuleType], Call]) -> list[Call]:
        return [call(module) for module in (flash_attn_interface, fa3_fwd_interface)]

    def paged_fa3() -> object:
        paged = {"seqused_k": lens, "block_table": table, "scheduler_metadata": metadata}
        return fa3_vllm.flash_attn_varlen_func(rows, *pages, 1, ones, 64, causal=True, fa_version=3, **paged)

    return {
        "flash_attn_func": both(lambda own: lambda: own.flash_attn_func(q, k, v, causal=True)),
        "flash_attn_varlen_func": both(
            lambda own: lambda: own.flash_attn_varlen_func(*packed, starts, starts, 64, 64, causal=True)
        ),
        "flash_attn_with_kvcache": both(
            lambda own: lambda: own.flash_attn_with_kvcache(last, k, v, cache_seqlens=lens, num_splits=1)
        ),
        "Plan.run, against vLLM's build with its metadata": [lambda: plan.run(rows, cache), paged_fa3],
    }


def main() -> None:
    with torch.device("cuda"):
        chosen = cases()
    print("| Call | attn, µs | FlashAttention-3, µs |\n| --- | --: | --: |")
    with torch.no_grad():
        for name, calls in chosen.items():
            ours, theirs = host_us(calls)
            print(f"| {name} | {ours:.1f} | {theirs:.1f} |")


if __name__ == "__main__":
    main()
