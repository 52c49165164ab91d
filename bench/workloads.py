"""The workloads of `attn bench`, as PyTorch tensors, and the check of a peer's result."""

import itertools
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

LATENT, ROPE = 512, 64


@dataclass(frozen=True)
class Workload:
    q_lens: list[int]
    kv_lens: list[int]
    heads: int = 32
    kv_heads: int = 8
    size: int = 128
    value_size: int = 0  # 0: like size, or the latent part in MLA
    page: int = 0  # 0: keys are contiguous
    causal: bool = True
    fp8: bool = False
    bias: int = 0  # the extent of a relative bias
    window_left: int = -1  # -1: no window
    sinks: bool = False

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(self.size)

    @property
    def stored_type(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.fp8 else torch.bfloat16

    @property
    def uniform(self) -> bool:
        return len(set(self.q_lens)) == 1

    @property
    def decode(self) -> bool:
        return max(self.q_lens) == 1

    @property
    def plain(self) -> bool:
        return not (self.mla or self.fp8 or self.bias)

    @property
    def mla(self) -> bool:
        return self.size == LATENT + ROPE

    @property
    def values(self) -> int:
        return LATENT if self.mla else self.value_size or self.size

    @property
    def slots(self) -> list[int]:
        """Each request's keys, rounded up to whole pages."""
        return [length + -length % (self.page or 1) for length in self.kv_lens]

    @property
    def input_bytes(self) -> int:
        key_bytes = self.kv_heads * (self.size + (0 if self.mla else self.values)) * (1 if self.fp8 else 2)
        reach = self.window_left if self.window_left >= 0 else max(self.kv_lens)
        keys = sum(min(kv, q + reach) for q, kv in zip(self.q_lens, self.kv_lens, strict=True))
        return keys * key_bytes + 2 * sum(self.q_lens) * self.heads * self.size


RAMP = [128 * i for i in range(1, 17)]
CHUNKS = [3001, 1777, 4099, 613], [3001, 5003, 4099, 613]
UNEVEN = [1013 + 997 * i % 5003 for i in range(53)]
WORKLOADS = {
    "P1": Workload([4096] * 4, [4096] * 4),
    "P2": Workload([4096] * 4, [4096] * 4, causal=False),
    "P3": Workload([16384], [16384]),
    "P4": Workload([4096] * 4, [4096] * 4, size=64),
    "P5": Workload([4096] * 4, [4096] * 4, heads=16, size=256),
    "P6": Workload(RAMP, RAMP, page=1),
    "P7": Workload([512] * 8, [8192] * 8, page=16),
    "D1": Workload([1] * 64, [4096] * 64, page=16),
    "D2": Workload([1], [32768], page=16),
    "D3": Workload([1] * 8, [1024] * 8, page=16),
    "D4": Workload([1] * 64, [4096] * 64, page=1),
    "D5": Workload([1] * 32, [65536] + [512] * 31, page=16),
    "D6": Workload([1] * 64, [4096] * 64, page=16, fp8=True),
    "D7": Workload([4] * 64, [4096] * 64, page=16),
    "R1": Workload([1] * 64, [4096] * 64, page=64, bias=512),
    "M1": Workload([1] * 64, [4096] * 64, heads=16, kv_heads=1, size=LATENT + ROPE, page=64),
    "M2": Workload([1] * 64, [4096] * 64, heads=128, kv_heads=1, size=LATENT + ROPE, page=64),
    "X1": Workload([2048] + [1] * 63, [2048] + [4096] * 63, page=16),
    "G1-prefill": Workload(*CHUNKS, kv_heads=32, page=16),
    "G1-decode": Workload([1] * 19, UNEVEN[:19], kv_heads=32, page=16),
    "G7-prefill": Workload(*CHUNKS, heads=28, kv_heads=4, page=16),
    "G7-decode": Workload([1] * 53, UNEVEN, heads=28, kv_heads=4, page=16),
    "G8-prefill": Workload(*CHUNKS, heads=64, page=16),
    "G8-decode": Workload([1] * 53, UNEVEN, heads=64, page=16),
    "K1-prefill": Workload(*CHUNKS, heads=64, size=64, page=16, window_left=127, sinks=True),
    "K1-decode": Workload([1] * 53, UNEVEN, heads=64, size=64, page=16, window_left=127, sinks=True),
    "H1-prefill": Workload(*CHUNKS, heads=16, kv_heads=16, size=192, value_size=128, page=16),
}


def find(name: str) -> Workload | None:
    """A workload of the list, or one named for its requests, queries and keys, such as 8x512x4000."""
    if sizes := re.fullmatch(r"(\d+)x(\d+)x(\d+)", name):
        requests, queries, keys = map(int, sizes.groups())
        return Workload([queries] * requests, [keys] * requests, page=16)
    return WORKLOADS.get(name)


def indices(values: Iterable[int]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32, device="cuda")


def starts(lengths: list[int]) -> list[int]:
    return [0, *itertools.accumulate(lengths)]


class Batch:
    """A workload's lengths and its table of shuffled pages."""

    def __init__(self, work: Workload) -> None:
        self.work = work
        self.q_starts, self.kv_starts = indices(starts(work.q_lens)), indices(starts(work.kv_lens))
        self.kv_lens = indices(work.kv_lens)
        counts = [length // (work.page or length) for length in work.slots]
        self.pages = torch.randperm(sum(counts), device="cuda").int()
        self.table = torch.nn.utils.rnn.pad_sequence(self.pages.split(counts), batch_first=True)
        self.page_starts = indices(starts(counts))

    def by_request(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(0, (len(self.work.q_lens), -1))


class Inputs:
    """One set of normal inputs, with keys and values both in order and in pages."""

    def __init__(self, batch: Batch) -> None:
        self.work = work = batch.work
        stored = work.stored_type

        def normal(tokens: int, heads: int, size: int = work.size) -> Tensor:
            return torch.randn(tokens, heads, size, dtype=torch.bfloat16, device="cuda")

        def paged(x: Tensor) -> Tensor:
            return x.view(torch.uint8).unflatten(0, (-1, work.page))[batch.pages.argsort()].view(stored)

        self.q = normal(sum(work.q_lens), work.heads)
        self.bias = normal(len(self.q), work.heads, work.bias)
        self.sinks = normal(1, 1, work.heads).flatten() if work.sinks else None
        self.stored_q = self.q.to(stored)
        self.k = normal(sum(work.slots), work.kv_heads).to(stored)
        self.v = (
            self.k[..., :LATENT] if work.mla else normal(len(self.k), work.kv_heads, work.values).to(stored)
        )
        if work.page:
            self.k_pages = paged(self.k)
            self.v_pages = self.k_pages[..., :LATENT] if work.mla else paged(self.v)

    def error(self, out: Tensor) -> float:
        """The worst |out - reference| / |reference| of a token, on up to eight tokens of three requests."""
        work = self.work
        out = out.reshape(len(self.q), -1).float()
        if not out.isfinite().all():
            return math.inf
        q_at, kv_at, worst = starts(work.q_lens), starts(work.slots), 0.0
        for r in {0, len(work.q_lens) // 2, len(work.q_lens) - 1}:
            q_len, kv_len = work.q_lens[r], work.kv_lens[r]
            rows = torch.linspace(0, q_len - 1, min(q_len, 8), device="cuda").long()
            q = self.q[q_at[r] + rows].float().unflatten(1, (work.kv_heads, -1))
            k, v = (x[kv_at[r] : kv_at[r] + kv_len].float() for x in (self.k, self.v))
            scores = torch.einsum("qhgd,khd->qhgk", q, k) * work.scale
            distance = (kv_len - q_len + rows)[:, None, None, None] - torch.arange(kv_len, device="cuda")
            if work.bias:
                bias = self.bias[q_at[r] + rows].float().unflatten(1, (work.kv_heads, -1))
                near = distance.clamp(0, work.bias - 1).expand_as(scores)
                scores += bias.gather(3, near) * (distance < work.bias)
            if work.causal:
                scores.masked_fill_(distance < 0, -math.inf)
            if work.window_left >= 0:
                scores.masked_fill_(distance > work.window_left, -math.inf)
            lse = scores.logsumexp(-1, keepdim=True)
            if self.sinks is not None:
                lse = lse.logaddexp(self.sinks.float().view(work.kv_heads, -1, 1))
            exact = torch.einsum("qhgk,khd->qhgd", (scores - lse).exp(), v).flatten(1)
            worst = max(worst, ((out[q_at[r] + rows] - exact).norm(dim=1) / exact.norm(dim=1)).max().item())
        return worst


Call = Callable[[Inputs], Tensor]
