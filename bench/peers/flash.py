"""FlashAttention-3 and -4, and FlashMLA."""

import functools

from inputs import Batch, Call


def fa3_vllm(batch: Batch) -> Call | None:
    """FlashAttention-3 as vLLM builds and calls it. With an fp8 cache it needs fp8 queries too."""
    from vllm.vllm_flash_attn import flash_attn_interface as fa3

    work = batch.work
    if work.relative_bias or (work.mla and work.fp8):
        return None
    attend = functools.partial(
        fa3.flash_attn_varlen_func,
        max_seqlen_q=max(work.q_lens),
        cu_seqlens_q=batch.q_starts,
        max_seqlen_k=max(work.kv_lens),
        softmax_scale=work.scale,
        causal=work.causal,
        window_size=(work.window_left, -1),
        softcap=work.soft_cap,
        fa_version=3,
    )
    if not work.page:
        return lambda x: attend(x.stored_q, x.k, x.v, cu_seqlens_k=batch.kv_starts)
    plan = fa3.get_scheduler_metadata(
        len(work.q_lens),
        max(work.q_lens),
        max(work.kv_lens),
        work.heads,
        work.kv_heads,
        work.rope if work.mla else work.size,
        batch.kv_lens,
        qkv_dtype=batch.stored_type,
        headdim_v=work.values,
        cu_seqlens_q=batch.q_starts,
        page_size=work.page,
        has_softcap=work.soft_cap > 0,
        causal=work.causal,
        window_size=(work.window_left, -1),
    )
    paged = functools.partial(
        attend, seqused_k=batch.kv_lens, block_table=batch.table, scheduler_metadata=plan
    )
    if work.mla:
        latent = work.values
        return lambda x: paged(x.q[..., latent:], x.k_pages[..., latent:], x.v_pages, q_v=x.q[..., :latent])
    return lambda x: paged(x.stored_q, x.k_pages, x.v_pages, s_aux=x.sinks)


def fa3_fwd(batch: Batch) -> Call | None:
    """FlashAttention-3 from the `fa3-fwd` wheel, which has no pages. It takes an encoder's keys packed."""
    from fa3_fwd_interface import flash_attn_func, flash_attn_varlen_func

    work = batch.work
    if not work.page:
        attend = functools.partial(
            flash_attn_func, softmax_scale=work.scale, causal=work.causal, num_splits=0
        )
        return lambda x: attend(*map(batch.by_request, (x.stored_q, x.k, x.v)))
    if work.causal or work.q_lens != work.kv_lens:
        return None
    layout = batch.q_starts, batch.slot_starts, max(work.q_lens), max(work.kv_lens)
    return lambda x: flash_attn_varlen_func(x.q, x.k, x.v, *layout, seqused_k=batch.kv_lens)


def fa4(batch: Batch) -> Call | None:
    """FlashAttention-4, on prefill: on Hopper it does not split keys."""
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    work = batch.work
    if not work.plain:
        return None
    if not work.page:
        return lambda x: flash_attn_func(*map(batch.by_request, (x.q, x.k, x.v)), causal=work.causal)[0]
    attend = functools.partial(
        flash_attn_varlen_func,
        cu_seqlens_q=batch.q_starts,
        max_seqlen_q=max(work.q_lens),
        max_seqlen_k=max(work.kv_lens),
        seqused_k=batch.kv_lens,
        page_table=batch.table,
        causal=work.causal,
    )
    return (lambda x: attend(x.q, x.k_pages, x.v_pages)[0]) if min(work.q_lens) > 16 else None


def flashmla(batch: Batch) -> Call | None:
    """DeepSeek's FlashMLA, as vLLM builds it."""
    from vllm.third_party.flashmla import flash_mla_interface as mla

    if not batch.work.mla or batch.work.fp8:
        return None
    latent = batch.work.values
    # The first call fills this in.
    plan, _ = mla.get_mla_metadata()
    attend = functools.partial(
        mla.flash_mla_with_kvcache, softmax_scale=batch.work.scale, causal=not batch.work.decode
    )
    return lambda x: attend(batch.by_request(x.q), x.k_pages, batch.table, batch.kv_lens, latent, plan)[0]
