"""This library through its Python package, to hold against `attn bench`."""

import torch

from inputs import Batch, Call, Inputs


def package(batch: Batch) -> Call:
    import attn

    work = batch.work
    config = attn.Config(
        torch.bfloat16,
        work.heads,
        work.kv_heads,
        work.size,
        value_size=work.values,
        values_in_keys=work.mla,
        page_size=work.page or 1,
        cache_dtype=batch.stored_type,
        causal=work.causal,
    )
    requests = attn.Batch(
        len(work.q_lens),
        work.q_lens[0] if work.uniform else sum(work.q_lens),
        query_indptr=None if work.uniform else batch.q_starts,
        slots=None if work.page else work.kv_lens[0],
        page_table=batch.table if work.page else None,
        key_lens=batch.kv_lens if work.page else None,
    )
    plan = attn.plan(config, requests, "cuda")

    def call(x: Inputs) -> torch.Tensor:
        k, v = (x.k_pages, x.v_pages) if work.page else map(batch.by_request, (x.k, x.v))
        bias = x.relative_bias if work.relative_bias else None
        return plan.run(x.q, attn.Cache(k, None if work.mla else v), relative_bias=bias)

    return call
