#!/usr/bin/env python3
"""Times `attn bench --device wgpu` and llama.cpp's Vulkan attention, in alternating rounds."""

import argparse
import ctypes
import json
import tempfile
import time
from ctypes import c_bool, c_float, c_int64, c_size_t, c_void_p
from pathlib import Path

import torch

import report
import workloads
from paced import Ours
from timing import Pace, alternate
from workloads import Workload

GGML_TYPES = {torch.float32: 0, torch.float16: 1}
# What llama.cpp asks of attention.
F32_PRECISION = 10
# A graph is timed on the host, so it needs so many launches that submitting it counts for little.
LEAST_LAUNCHES = 32
TOLERANCE = 5e-3


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class Ggml:
    def __init__(self, library: str) -> None:
        self.library = ctypes.CDLL(library)
        self.backend = self("backend_vk_init", c_size_t(0))

    def __call__(self, name: str, *arguments: object) -> c_void_p:
        function = getattr(self.library, f"ggml_{name}")
        function.restype = c_void_p
        return c_void_p(function(*arguments))


class Graph:
    """Launches of one workload, on copies of its inputs."""

    def __init__(self, ggml: Ggml, work: Workload) -> None:
        self.ggml, self.launches = ggml, max(work.input_copies, LEAST_LAUNCHES if work.decode else 4)
        self.context = ggml("init", InitParams(16 << 20, None, True))
        requests, q_len, kv_len = len(work.q_lens), work.q_lens[0], work.kv_lens[0]
        q = torch.randn(requests, work.heads, q_len, work.size)
        k, v = torch.randn(2, requests, work.kv_heads, kv_len, work.size, dtype=torch.float16)
        mask = torch.full((1, 1, q_len, kv_len), -torch.inf, dtype=torch.float16).triu(kv_len - q_len + 1)
        inputs = [q, k, v, mask] if work.causal and not work.decode else [q, k, v]

        copies = [[self.declare(tensor) for tensor in inputs] for _ in range(work.input_copies)]
        self.graph = ggml("new_graph", self.context)
        for launch in range(self.launches):
            operands = [*copies[launch % len(copies)], None][:4]
            out = ggml("flash_attn_ext", self.context, *operands, c_float(work.scale), c_float(), c_float())
            ggml("flash_attn_ext_set_prec", out, F32_PRECISION)
            ggml("build_forward_expand", self.graph, out)
        self.memory = ggml("backend_alloc_ctx_tensors", self.context, ggml.backend)
        for copy in copies:
            for tensor, data in zip(copy, inputs, strict=True):
                self.transfer("set", tensor, data)

        self.run()
        first = torch.empty(q_len, work.heads, work.size)
        self.transfer("get", out, first)
        scores = q[0, 0] @ k[0, 0].float().T * work.scale + (mask[0, 0] if work.causal else 0)
        expected = scores.softmax(-1) @ v[0, 0].float()
        if not (first[:, 0] - expected).norm() < TOLERANCE * expected.norm():
            raise SystemExit("llama.cpp's result is wrong")

    def declare(self, like: torch.Tensor) -> c_void_p:
        sizes = map(c_int64, reversed(like.shape))
        return self.ggml("new_tensor_4d", self.context, GGML_TYPES[like.dtype], *sizes)

    def transfer(self, way: str, tensor: c_void_p, data: torch.Tensor) -> None:
        self.ggml(
            f"backend_tensor_{way}", tensor, c_void_p(data.data_ptr()), c_size_t(), c_size_t(data.nbytes)
        )

    def run(self) -> float:
        start = time.perf_counter()
        self.ggml("backend_graph_compute", self.ggml.backend, self.graph)
        return time.perf_counter() - start

    def close(self) -> None:
        self.ggml("backend_buffer_free", self.memory)
        self.ggml("free", self.context)


def compare(ours: Ours, graph: Graph, pace: Pace) -> tuple[float, float]:
    """Our µs, and llama.cpp's."""

    def burst() -> float:
        return 1e6 * pace.burst(lambda count: [graph.run() for _ in range(count)]) / graph.launches

    ours.wait()
    [theirs] = alternate(ours.rounds, ours.burst, [burst])
    graph.close()
    return ours.result(), theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attn", default="attn", help="the attn binary")
    parser.add_argument("--ggml", default="libggml-vulkan.so", help="llama.cpp's library")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the results, which report.py reads")
    args = parser.parse_args()
    method, chosen = workloads.read(args.attn, [], {"vulkan"})
    ggml, command = Ggml(args.ggml), [args.attn, "bench", "--device", "wgpu"]

    if torch.cuda.is_available():
        # Without a CUDA context an H100 idles at a sixth of its clock, even in short bursts through Vulkan.
        torch.zeros(1, device="cuda")

    print(report.HEADING)
    rows: list[report.Row] = []
    with tempfile.TemporaryDirectory() as folder:
        for name, work in chosen:
            assert work
            us, theirs = compare(
                Ours(command, name, args.rounds, Path(folder)), Graph(ggml, work), method.gpu
            )
            rows.append(report.row(name, args.rounds, us, {"llama.cpp": theirs}))
            print(report.line(rows[-1]), flush=True)
    if args.json:
        args.json.write_text(json.dumps({"device": "Vulkan", "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
