"""A workload's inputs as PyTorch tensors on the GPU, and the check of a peer's result."""

import itertools
import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from workloads import Workload


def indices(values: Iterable[int]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32, device="cuda")


def starts(lengths: list[int]) -> list[int]:
    return [0, *itertools.accumulate(lengths)]


class Batch:
    """A workload's lengths and its table of shuffled pages."""

    def __init__(self, work: Workload) -> None:
        self.work = work
        self.stored_type = torch.float8_e4m3fn if work.fp8 else torch.bfloat16
        self.q_starts, self.kv_starts = indices(starts(work.q_lens)), indices(starts(work.kv_lens))
        self.kv_lens, self.slot_starts = indices(work.kv_lens), indices(starts(work.slots))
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
        stored = batch.stored_type

        def normal(tokens: int, heads: int, size: int = work.size) -> Tensor:
            return torch.randn(tokens, heads, size, dtype=torch.bfloat16, device="cuda")

        def paged(x: Tensor) -> Tensor:
            return x.view(torch.uint8).unflatten(0, (-1, work.page))[batch.pages.argsort()].view(stored)

        self.q = normal(sum(work.q_lens), work.heads)
        self.relative_bias = normal(len(self.q), work.heads, work.relative_bias)
        self.bias = normal(work.heads, work.q_lens[0], work.kv_lens[0])[None] if work.bias else None
        self.sinks = normal(1, 1, work.heads).flatten() if work.sinks else None
        self.stored_q = self.q.to(stored)
        self.k = normal(sum(work.slots), work.kv_heads).to(stored)
        self.v = (
            self.k[..., : work.values]
            if work.mla
            else normal(len(self.k), work.kv_heads, work.values).to(stored)
        )
        if work.page:
            self.k_pages = paged(self.k)
            self.v_pages = self.k_pages[..., : work.values] if work.mla else paged(self.v)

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
            if work.soft_cap:
                scores = (scores / work.soft_cap).tanh() * work.soft_cap
            if self.bias is not None:
                scores += self.bias[0][:, rows].transpose(0, 1).unflatten(1, (work.kv_heads, -1))
            distance = (kv_len - q_len + rows)[:, None, None, None] - torch.arange(kv_len, device="cuda")
            if work.relative_bias:
                bias = self.relative_bias[q_at[r] + rows].float().unflatten(1, (work.kv_heads, -1))
                near = distance.clamp(0, work.relative_bias - 1).expand_as(scores)
                scores += bias.gather(3, near) * (distance < work.relative_bias)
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
