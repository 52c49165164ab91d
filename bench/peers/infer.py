"""FlashInfer's kernels."""

import functools

import torch
from torch import Tensor

from inputs import Batch, Call, indices

# A variant of FlashInfer's attention that adds `bias[token, head, distance]`.
RELATIVE_BIAS = """
struct RelativeBias : AttentionVariantBase {
  static constexpr bool use_softmax = true;
  uint32_t window_left, qo_len, kv_len, first_token;
  float sm_scale_log2, inverse_scale;

  template <typename Params>
  __device__ __host__ RelativeBias(const Params& params, uint32_t batch_idx, uint8_t* smem_ptr) {
    qo_len = params.get_qo_len(batch_idx);
    window_left = kv_len = params.get_kv_len(batch_idx);
    first_token = params.q_indptr[batch_idx];
    sm_scale_log2 = params.sm_scale * math::log2e;
    inverse_scale = 1.0 / params.sm_scale;
  }

  REGISTER_LOGITS_TRANSFORM(params, logits, batch_idx, qo_idx, kv_idx, qo_head_idx, kv_head_idx, {
    const uint32_t distance = kv_len - qo_len + qo_idx - kv_idx;
    if (distance >= EXTENT || qo_idx >= qo_len) return logits;
    const uint32_t row = (first_token + qo_idx) * params.num_qo_heads + qo_head_idx;
    return logits + float(params.bias[row * EXTENT + distance]) * inverse_scale;
  })
};
"""


def scratch() -> Tensor:
    return torch.zeros(512 << 20, dtype=torch.uint8, device="cuda")


def mma(batch: Batch) -> Call | None:
    """Its default for decode. Contiguous prefill belongs to `wgmma`."""
    return attention("fa2", batch) if batch.work.page and not (batch.work.mla and batch.work.fp8) else None


def wgmma(batch: Batch) -> Call | None:
    """Its default for prefill and MLA on Hopper."""
    return None if batch.work.fp8 or batch.work.relative_bias else attention("fa3", batch)


def attention(backend: str, batch: Batch) -> Call:
    import flashinfer

    work, bf16 = batch.work, torch.bfloat16
    types = {"q_data_type": bf16, "kv_data_type": batch.stored_type}
    if work.mla:
        op = flashinfer.mla.BatchMLAPagedAttentionWrapper(scratch(), backend=backend)
        pages = flashinfer.mla.MLAPlanMetadata.csr(
            batch.q_starts, batch.page_starts, batch.pages, batch.kv_lens
        )
        sizes = {
            "num_heads": work.heads,
            "head_dim_ckv": work.values,
            "head_dim_kpe": work.rope,
            "page_size": work.page,
        }
        op.plan(metadata=pages, causal=not work.decode, sm_scale=work.scale, **sizes, **types)
        return lambda x: op.run(query=x.q, kv_cache=x.k_pages.squeeze(2))
    heads = work.heads, work.kv_heads, work.size
    if not work.page:
        op = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(scratch(), backend=backend)
        op.plan(batch.q_starts, batch.kv_starts, *heads, causal=work.causal, **types)
        return lambda x: op.run(x.q, x.k, x.v)

    last_pages = indices((length - 1) % work.page + 1 for length in work.kv_lens)
    layout = batch.page_starts, batch.pages, last_pages, *heads, work.page
    prefill = functools.partial(flashinfer.BatchPrefillWithPagedKVCacheWrapper, backend=backend)
    if work.relative_bias:
        signature = [
            f"relative_bias_{work.relative_bias}",
            bf16,
            bf16,
            bf16,
            torch.int32,
            work.size,
            work.size,
        ]
        extras = [["bias"], ["nv_bfloat16"], ["sm_scale"], ["double"]]
        source = ["RelativeBias", RELATIVE_BIAS.replace("EXTENT", str(work.relative_bias))]
        op = prefill(scratch(), jit_args=[*signature, *extras, *source])
        op.plan(batch.q_starts, *layout, causal=not work.decode, **types)
        return lambda x: op.run(x.q, (x.k_pages, x.v_pages), x.relative_bias, work.scale)
    if work.decode:
        op = flashinfer.BatchDecodeWithPagedKVCacheWrapper(scratch(), use_tensor_cores=True, backend=backend)
        op.plan(*layout, **types)
    else:
        op = prefill(scratch())
        op.plan(batch.q_starts, *layout, causal=work.causal, **types)
    return lambda x: op.run(x.q, (x.k_pages, x.v_pages))


def persistent(batch: Batch) -> Call | None:
    """`BatchAttention`: one kernel for prefill and decode together."""
    import flashinfer

    work = batch.work
    if not (work.plain and work.page):
        return None
    op, sizes = flashinfer.BatchAttention(), (work.heads, work.kv_heads, work.size, work.values, work.page)
    op.plan(batch.q_starts, batch.page_starts, batch.pages, batch.kv_lens, *sizes, causal=work.causal)
    return lambda x: op.run(x.q, (x.k_pages, x.v_pages))[0]


def xqa(batch: Batch) -> Call | None:
    """TensorRT-LLM's decode kernels."""
    import flashinfer

    work, queries = batch.work, batch.work.q_lens[0]
    if not work.uniform or queries > 16 or work.page < 16 or work.mla or work.relative_bias:
        return None
    # Each draft token has a word of mask bits.
    causal = indices([(2 << i) - 1 for i in range(queries)] * len(work.q_lens))
    mask = None if work.decode else causal.view(-1, queries, 1).view(torch.uint16)
    rest = scratch(), batch.table, batch.kv_lens.view(torch.uint32), max(work.kv_lens), work.scale
    attend = flashinfer.decode.xqa_batch_decode_with_kv_cache
    return lambda x: attend(x.q, (x.k_pages, x.v_pages), *rest, q_len_per_req=queries, mask=mask)
