"""Other libraries' kernels. A peer plans for a batch, untimed, and gives the call to time, or None."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from workloads import LATENT, ROPE, Batch, Inputs

Call = Callable[[Inputs], Tensor]


def fa3_vllm(batch: Batch) -> Call | None:
    """FlashAttention-3 as vLLM builds and calls it. With an fp8 cache it needs fp8 queries too."""
    from vllm.vllm_flash_attn import flash_attn_interface as fa3

    work = batch.work
    attend = functools.partial(
        fa3.flash_attn_varlen_func,
        max_seqlen_q=max(work.q_lens),
        cu_seqlens_q=batch.q_starts,
        max_seqlen_k=max(work.kv_lens),
        softmax_scale=work.size**-0.5,
        causal=work.causal,
        fa_version=3,
    )
    if not work.page:
        return lambda x: attend(x.q, x.k, x.v, cu_seqlens_k=batch.kv_starts)
    plan = fa3.get_scheduler_metadata(
        len(work.q_lens),
        max(work.q_lens),
        max(work.kv_lens),
        work.heads,
        work.kv_heads,
        ROPE if work.mla else work.size,
        batch.kv_lens,
        qkv_dtype=torch.float8_e4m3fn if work.fp8 else torch.bfloat16,
        headdim_v=work.values,
        cu_seqlens_q=batch.q_starts,
        page_size=work.page,
        causal=work.causal,
    )
    paged = functools.partial(
        attend, seqused_k=batch.kv_lens, block_table=batch.table, scheduler_metadata=plan
    )
    if work.mla:
        return lambda x: paged(x.q[..., LATENT:], x.k_pages[..., LATENT:], x.v_pages, q_v=x.q[..., :LATENT])
    return lambda x: paged(x.stored_q, x.k_pages, x.v_pages)


def pytorch(backend: str, batch: Batch) -> Call | None:
    """One back end of `scaled_dot_product_attention`, which takes only contiguous keys."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    work = batch.work

    def call(x: Inputs) -> Tensor:
        q, k, v = (t.unflatten(0, (len(work.q_lens), -1)).transpose(1, 2) for t in (x.q, x.k, x.v))
        with sdpa_kernel(getattr(SDPBackend, backend)):
            attend = torch.nn.functional.scaled_dot_product_attention
            return attend(q, k, v, is_causal=work.causal, enable_gqa=True).transpose(1, 2)

    return None if work.page else call


PEERS: dict[str, Callable[[Batch], Call | None]] = {
    "fa3_vllm": fa3_vllm,
    "fa2": functools.partial(pytorch, "FLASH_ATTENTION"),
    "cudnn": functools.partial(pytorch, "CUDNN_ATTENTION"),
}
