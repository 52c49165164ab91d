"""AMD's AITER. No AMD card has run these calls: they follow its source and its own tests."""

import functools

import torch
from torch import Tensor

from inputs import Batch, Call, Inputs, indices

# The keys that one block of its paged decode takes.
PARTITION = 256


def attention(batch: Batch) -> Call | None:
    import aiter

    work = batch.work
    # On a gfx942 its fp8 is FNUZ, which no cache of ours has.
    has_fp8 = work.decode and not work.mla and aiter.dtypes.fp8 == batch.stored_type
    if work.relative_bias or (work.fp8 and not has_fp8):
        return None
    if work.mla:
        return mla(batch)
    if not work.page:
        attend = functools.partial(aiter.flash_attn_func, softmax_scale=work.scale, causal=work.causal)
        return lambda x: attend(*map(batch.by_request, (x.q, x.k, x.v)))
    return decode(batch) if work.decode else prefill(batch)


def prefill(batch: Batch) -> Call:
    import aiter

    work = batch.work
    attend = functools.partial(
        aiter.mha_batch_prefill_func,
        cu_seqlens_q=batch.q_starts,
        kv_indptr=batch.page_starts,
        # Its kernel may read ids past the last.
        kv_page_indices=torch.nn.functional.pad(batch.pages, (0, 256)),
        max_seqlen_q=max(work.q_lens),
        max_seqlen_k=max(work.kv_lens),
        softmax_scale=work.scale,
        causal=work.causal,
        kv_last_page_lens=indices((length - 1) % work.page + 1 for length in work.kv_lens),
    )
    return lambda x: attend(x.q, x.k_pages, x.v_pages)


def decode(batch: Batch) -> Call:
    import aiter

    work, longest = batch.work, max(batch.work.kv_lens)
    # Each partition of each row leaves a bf16 output, a maximum and a sum.
    partials = len(work.q_lens) * work.heads * -(-longest // PARTITION)
    scratch = torch.empty(partials * (2 * work.size + 8), dtype=torch.uint8, device="cuda")
    one = torch.ones(1, device="cuda")

    def call(x: Inputs) -> Tensor:
        out = torch.empty_like(x.q)
        aiter.paged_attention_v1(
            out=out,
            workspace_buffer=scratch,
            query=x.q,
            key_cache=x.k_pages,
            value_cache=x.v_pages,
            scale=work.scale,
            block_tables=batch.table,
            cu_query_lens=batch.q_starts,
            context_lens=batch.kv_lens,
            max_context_len=longest,
            alibi_slopes=None,
            kv_cache_dtype="fp8" if work.fp8 else "auto",
            kv_cache_layout="NHD",
            logits_soft_cap=0.0,
            k_scale=one,
            v_scale=one,
            partition_size=PARTITION,
        )
        return out

    return call


def mla(batch: Batch) -> Call:
    """It takes the same cache as pages of one token."""
    from aiter.mla import mla_decode_fwd

    work = batch.work
    slots = (batch.table[..., None] * work.page + indices(range(work.page))).flatten(1)
    attend = functools.partial(
        mla_decode_fwd,
        qo_indptr=batch.q_starts,
        kv_indptr=batch.kv_starts,
        kv_indices=torch.cat([row[:length] for row, length in zip(slots, work.kv_lens, strict=True)]),
        kv_last_page_lens=torch.ones_like(batch.kv_lens),
        max_seqlen_q=max(work.q_lens),
        sm_scale=work.scale,
    )

    def call(x: Inputs) -> Tensor:
        out = x.q.new_empty(len(x.q), work.heads, work.values)
        attend(x.q, x.k_pages.view(-1, 1, 1, work.size), out)
        return out

    return call
