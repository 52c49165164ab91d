"""PyTorch's own attention, and cuDNN."""

import torch
from torch import Tensor

from inputs import Batch, Call, Inputs, indices


def pytorch(backends: list[str], batch: Batch) -> Call | None:
    """`scaled_dot_product_attention` on its choice of these back ends. It takes only contiguous keys."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    work = batch.work

    def call(x: Inputs) -> Tensor:
        q, k, v = (batch.by_request(tokens).transpose(1, 2) for tokens in (x.q, x.k, x.v))
        with sdpa_kernel([getattr(SDPBackend, backend) for backend in backends]):
            attend = torch.nn.functional.scaled_dot_product_attention
            return attend(q, k, v, x.bias, is_causal=work.causal, enable_gqa=True).transpose(1, 2)

    return None if work.page or work.fp8 else call


def cudnn_attention(batch: Batch) -> Call | None:
    if not batch.work.page:
        return pytorch(["CUDNN_ATTENTION"], batch)
    return cudnn_paged(batch) if batch.work.plain and batch.work.uniform else None


def cudnn_paged(batch: Batch) -> Call:
    import cudnn

    def by_head(x: Inputs) -> list[Tensor]:
        return [tensor.transpose(1, 2) for tensor in (batch.by_request(x.q), x.k_pages, x.v_pages)]

    work, handle, types = batch.work, cudnn.create_handle(), cudnn.data_type
    graph = cudnn.pygraph(
        handle=handle,
        io_data_type=types.BFLOAT16,
        intermediate_data_type=types.FLOAT,
        compute_data_type=types.FLOAT,
    )
    table = batch.table.view(len(work.q_lens), 1, -1, 1)
    layout = [table, table, indices(work.q_lens).view(-1, 1, 1, 1), batch.kv_lens.view(-1, 1, 1, 1)]
    example = by_head(Inputs(batch))
    q, k, v, k_table, v_table, q_lens, kv_lens = nodes = [graph.tensor_like(x) for x in example + layout]
    result, _ = graph.sdpa(
        q=q,
        k=k,
        v=v,
        generate_stats=False,
        attn_scale=work.scale,
        use_causal_mask_bottom_right=not work.decode,
        use_padding_mask=True,
        seq_len_q=q_lens,
        seq_len_kv=kv_lens,
        paged_attention_k_table=k_table,
        paged_attention_v_table=v_table,
        paged_attention_max_seq_len_kv=max(work.slots),
    )
    result.set_output(True).set_dim(example[0].shape).set_stride(example[0].stride())
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    scratch = torch.empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8, device="cuda")

    def call(x: Inputs) -> Tensor:
        out = torch.empty_like(x.q)
        cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
        bound = zip([*nodes, result], [*by_head(x), *layout, out], strict=True)
        graph.execute(dict(bound), scratch, handle=handle)
        return out

    return call
