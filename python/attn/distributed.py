"""Attention over keys that are spread over the ranks of a `torch.distributed` group."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import Unpack

from ._attention import Options, Plan, attend, empty_result, merge, value_size_of
from ._cache import Cache
from ._native import InvalidError
from ._problem import Batch, Config

Group: TypeAlias = dist.ProcessGroup | None


def shard(batch: Batch, group: Group = None) -> Batch:
    """This rank's view of a step in which the ranks take turns at each request's keys.

    `batch` has the whole `key_lens`, and this rank's pages or rows. A write with the result stores only this
    rank's tokens.
    """
    fixed = (batch.key_indptr, batch.first_slots, batch.causal_offset, batch.key_offset, batch.key_stride)
    if batch.key_lens is None or any(field is not None for field in fixed):
        raise InvalidError(
            "batch: expected key_lens with a page table or rows, and no offsets, stride or first slots"
        )
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    query_lens = batch.queries if batch.query_indptr is None else batch.query_indptr.diff()
    return replace(
        batch,
        key_lens=(batch.key_lens + (ranks - 1 - rank)) // ranks,
        causal_offset=batch.key_lens - (query_lens if batch.query_lens is None else batch.query_lens),
        key_offset=rank,
        key_stride=ranks,
    )


def _partial(config: Config, q: Tensor) -> tuple[Tensor, Tensor]:
    return empty_result(value_size_of(config), q, torch.float32), q.new_empty(
        q.shape[:-1], dtype=torch.float32
    )


def decode(plan: Plan, q: Tensor, cache: Cache, group: Group = None, **options: Unpack[Options]) -> Tensor:
    """Attends the same queries to each rank's `cache`, and gives every rank the result over them all."""
    own, out, lse = _partial(plan.config, q), options.get("out"), options.get("lse")
    options["out"], options["lse"] = own
    if dist.get_rank(group) > 0:
        options["sinks"] = None
    plan.run(q, cache, **options)
    outs, lses = ([torch.empty_like(part) for _ in range(dist.get_world_size(group))] for part in own)
    for transfer in [
        dist.all_gather(parts, part, group, async_op=True)
        for parts, part in zip((outs, lses), own, strict=True)
    ]:
        transfer.wait()
    out = empty_result(value_size_of(plan.config), q) if out is None else out
    merged = merge(outs, lses, out=out, lse_base_two=plan.config.lse_base_two)
    if lse is not None:
        lse.copy_(merged[1])
    return out


@dataclass(frozen=True)
class _Chunk:
    """The same part of every request, packed."""

    number: int
    starts: list[int]
    lens: list[int]
    tokens: slice


def _chunks(lens: Sequence[int], rank: int, ranks: int) -> list[_Chunk]:
    """Each rank has an early and a late chunk of every request, which evens out causal work."""
    chunks, first = [], 0
    for number in (rank, 2 * ranks - 1 - rank):
        starts, ends = ([length * edge // (2 * ranks) for length in lens] for edge in (number, number + 1))
        own = [end - start for start, end in zip(starts, ends, strict=True)]
        chunks.append(_Chunk(number, starts, own, slice(first, first + sum(own))))
        first += sum(own)
    return chunks


def zigzag(lens: Sequence[int], group: Group = None) -> Tensor:
    """Which tokens this rank holds for `prefill`, of packed prompts of these lengths."""
    firsts = list(accumulate(lens, initial=0))
    runs = [
        torch.arange(length) + first + start
        for chunk in _chunks(lens, dist.get_rank(group), dist.get_world_size(group))
        for first, start, length in zip(firsts, chunk.starts, chunk.lens, strict=False)
    ]
    return torch.cat([torch.arange(0), *runs])


def _pass_on(held: Sequence[Tensor], coming: int, group: Group) -> tuple[list[Tensor], list[dist.Work]]:
    """Starts sending `held` round the ring, and receiving so many tokens in their place."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    after, before = (
        dist.get_global_rank(group or dist.group.WORLD, (rank + step) % ranks) for step in (1, -1)
    )
    # NCCL needs every rank in a group's first transfers, so one with no tokens sends a blank one.
    held = [tensor if len(tensor) else tensor.new_empty((1, *tensor.shape[1:])) for tensor in held]
    received = [tensor.new_empty((max(coming, 1), *tensor.shape[1:])) for tensor in held]
    transfers = [
        dist.P2POp(transfer, tensor.view(torch.uint8), peer, group)
        for transfer, tensors, peer in ((dist.isend, held, after), (dist.irecv, received, before))
        for tensor in tensors
    ]
    return [tensor[:coming] for tensor in received], dist.batch_isend_irecv(transfers)


def prefill(
    config: Config,
    lens: Sequence[int],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: Group = None,
    *,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
) -> Tensor:
    """Attention within whole prompts, for this rank's `zigzag` tokens: `[tokens, heads, size]`.

    Keys and values go round the ring, each while it is attended to.
    """
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    chunks = [_chunks(lens, other, ranks) for other in range(ranks)]
    counts = [late.tokens.stop for _, late in chunks]
    if min(lens, default=0) < 0 or any(tensor.shape[0] != counts[rank] for tensor in (q, k, v)):
        raise InvalidError(f"q, k and v: expected the {counts[rank]} tokens that zigzag gives this rank")
    # One upload has every chunk's offsets among the tokens, and its positions.
    ordered = sorted((chunk for pair in chunks for chunk in pair), key=lambda chunk: chunk.number)
    lists = torch.tensor(
        [[*accumulate(chunk.lens, initial=0), *chunk.starts] for chunk in ordered], device=q.device
    )
    indptrs, starts = lists.split([len(lens) + 1, len(lens)], dim=1)

    held = [k.contiguous(), v.contiguous()]
    parts: list[list[tuple[Tensor, Tensor]]] = [[], []]
    for step in range(ranks):
        source = (rank - step) % ranks
        received, transfers = _pass_on(held, counts[source - 1], group) if step + 1 < ranks else (held, [])
        for queries, results in zip(chunks[rank], parts, strict=True):
            own = q[queries.tokens]
            for keys in chunks[source]:
                if config.causal and keys.number > queries.number:
                    continue
                cache = Cache(held[0][keys.tokens], held[1][keys.tokens])
                batch = Batch(
                    len(lens),
                    own.shape[0],
                    query_indptr=indptrs[queries.number],
                    causal_offset=starts[queries.number],
                    slots=cache.k.shape[0],
                    key_indptr=indptrs[keys.number],
                    key_offset=starts[keys.number],
                )
                out, lse = _partial(config, own)
                once = sinks if keys.number == queries.number else None
                attend(config, batch, own, cache, out=out, lse=lse, sinks=once, alibi_slopes=alibi_slopes)
                results.append((out, lse))
            if len(results) > 1:
                outs, lses = zip(*results, strict=True)
                results[:] = [merge(outs, lses, lse_base_two=config.lse_base_two)]
        for transfer in transfers:
            transfer.wait()
        held = received

    out = empty_result(value_size_of(config), q)
    for queries, [(merged, _)] in zip(chunks[rank], parts, strict=True):
        out[queries.tokens] = merged
    return out
