#!/usr/bin/env python3
"""Times sparse attention against FlashMLA, and top-k against FlashInfer and PyTorch."""

import argparse
import functools
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from graph import Graph
from paced import Ours
from timing import Pace, alternate

ENTRIES, PAGE, TOLERANCE = 2048, 64, 1e-2
# A call on inputs of its own, and the error of its result.
Trial = tuple[Callable[[], Tensor], Callable[[Tensor], float]]


def flashmla(work: dict[str, Any]) -> Trial:
    """As ours, each entry is drawn from its own stretch of its request's keys, in shuffled pages."""
    from vllm.third_party.flashmla import flash_mla_interface as mla

    requests, queries, keys = len(work["q_lens"]), work["q_lens"][0], work["kv_lens"][0]
    step, scale = keys // ENTRIES, 576**-0.5
    chosen = torch.arange(0, keys, step) + torch.randint(step, (requests, queries, ENTRIES))
    table = torch.randperm(requests * keys // PAGE).view(requests, -1)
    slots = (table.gather(1, chosen.flatten(1) // PAGE).view_as(chosen) * PAGE + chosen % PAGE).int()
    q = torch.randn(requests, queries, work["heads"], 576, dtype=torch.bfloat16)
    cache = torch.randn(requests * keys, 1, 576, dtype=torch.bfloat16)
    is_grouped = work["cache_layout"] == "Grouped"
    if is_grouped:
        codes = cache[..., :512].to(torch.float8_e4m3fn)
        parts = (codes, torch.ones(len(cache), 1, 4), cache[..., 512:].contiguous())
        rows = torch.cat([part.view(torch.uint8) for part in parts], -1).view(-1, PAGE, 1, 656)
        cache[..., :512] = codes.bfloat16()
    last = cache[slots[-1, -1].long(), 0].float()

    def error(out: Tensor) -> float:
        exact = (q[-1, -1].float() @ last.T * scale).softmax(-1) @ last[:, :512]
        return float((out.flatten(0, -3)[-1].float() - exact).norm() / exact.norm())

    if not is_grouped:
        return lambda: mla.flash_mla_sparse_fwd(q[0], cache, slots[0, :, None], scale)[0], error
    plan, _ = mla.get_mla_metadata()
    options = {"softmax_scale": scale, "is_fp8_kvcache": True, "indices": slots}
    return lambda: mla.flash_mla_with_kvcache(q, rows, None, None, 512, plan, **options)[0], error


def top_k(choose: Callable[[Tensor], Tensor], work: dict[str, Any]) -> Trial:
    scores = torch.randn(work["rows"], work["columns"])
    least = scores[-1].topk(ENTRIES).values[-1]
    return lambda: choose(scores), lambda out: float((scores[-1, out[-1].long()] < least).float().mean())


def flashinfer_top_k(scores: Tensor) -> Tensor:
    import flashinfer

    return flashinfer.top_k(scores, ENTRIES)[1]


PEERS: dict[str, tuple[str, Callable[[dict[str, Any]], Trial]]] = {
    "flashmla": ("attention", flashmla),
    "flashinfer": ("top_k", functools.partial(top_k, flashinfer_top_k)),
    "torch.topk": ("top_k", functools.partial(top_k, lambda x: x.topk(ENTRIES, sorted=False).indices)),
}


def prepare(name: str, workload: dict[str, Any], least_launches: int) -> Graph | None:
    kind, trial = PEERS[name]
    work = workload.get(kind)
    if work is None or (kind == "attention" and (work["causal"] or not work["values_in_keys"])):
        return None
    try:
        with torch.device("cuda"):
            trials = [trial(work) for _ in range(workload["input_copies"])]
        graph = Graph([call for call, _ in trials] * math.ceil(least_launches / len(trials)))
        graph.replay(1)
        if not (error := trials[-1][1](graph.out)) < TOLERANCE:
            raise RuntimeError(f"its error is {error:.1e}")
    except Exception as failure:
        print(f"{name} failed on {workload['name']}: {str(failure)[:200]}", file=sys.stderr)
        return None
    return graph


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attn", required=True)
    parser.add_argument("--workloads", nargs="+", default=["A"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    printed = json.loads(subprocess.check_output([args.attn, "workloads", *args.workloads]))
    pace, results = Pace(**printed["method"]["gpu"]), []
    print("| Workload | attn, µs | Peers, µs and ratio |\n| --- | --: | --- |")
    with tempfile.TemporaryDirectory() as folder:
        command = [args.attn, "bench"]
        started = [Ours(command, own["name"], args.rounds, Path(folder)) for own in printed["workloads"]]
        for ours in started:
            ours.wait()
        for workload, ours in zip(printed["workloads"], started, strict=True):
            prepared = {name: prepare(name, workload, printed["method"]["least_launches"]) for name in PEERS}
            graphs = {name: graph for name, graph in prepared.items() if graph}
            bursts = [functools.partial(graph.burst, pace) for graph in graphs.values()]
            peers, us = (
                dict(zip(graphs, alternate(args.rounds, ours.burst, bursts), strict=True)),
                ours.result(),
            )
            results.append({"workload": workload["name"], "attn": us, "peers": peers, "rounds": args.rounds})
            theirs = ", ".join(f"{name} {time:.1f} ({time / us:.2f})" for name, time in peers.items())
            print(f"| {workload['name']} | {us:.1f} | {theirs} |", flush=True)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
