"""FlashAttention-3's functions for inference, which here also take `sinks` and `alibi_slopes`.

Its hints for speed, such as `num_splits` and the longest lengths, change nothing here.
"""

from typing import Any

import torch
from torch import Tensor

from ._attention import Options, empty_result, merge
from ._cache import Cache, Rope
from ._call import call
from ._native import InvalidError, UnsupportedError
from ._problem import Batch

BatchFields = dict[str, Any]
Descales = tuple[Tensor | None, Tensor | None, Tensor | None]


def _rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _require_rank(rank: int, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dim() != rank:
            raise InvalidError(f"{name}: got shape {list(tensor.shape)}, expected {rank} axes")


def _refuse_dropout(dropout_p: float) -> None:
    if dropout_p:
        raise UnsupportedError(f"dropout_p: got {dropout_p}, but attn has no dropout")


def _refuse_fp8_with(qv: Tensor | None, *tensors: Tensor) -> None:
    if qv is not None and any(tensor.itemsize == 1 for tensor in (qv, *tensors)):
        raise UnsupportedError("qv: its descales have no meaning in fp8; use attn.attend for MLA in fp8")


def _forward(
    batch: BatchFields,
    tensors: tuple[Tensor, Tensor, Tensor, Tensor | None],
    descales: Descales,
    scores: tuple[float | None, bool, tuple[int, int], int, float],
    options: Options,
    returns_lse: bool,
) -> Any:  # noqa: ANN401
    (q, k, v, qv), (scale, causal, window, chunk, cap) = tensors, scores
    # Callers also give a window as a tensor on the host.
    left, right = int(window[0]), int(window[1])
    _refuse_fp8_with(qv, q, k, v)
    q, k, v = _rows(q), _rows(k), _rows(v)
    # These are the fields of a `Config`, which would take longer to make than a launch.
    arguments = {
        "q": q,
        "k": k,
        "v": v,
        "dtype": q.dtype,
        "heads": q.shape[-2],
        "kv_heads": k.shape[-2],
        "head_size": q.shape[-1],
        "value_size": v.shape[-1],
        "page_size": None if batch.get("page_table") is None else k.shape[1],
        "cache_dtype": k.dtype,
        "value_cache_dtype": v.dtype,
        "scale": scale,
        "causal": causal,
        "window_left": left if left >= 0 else None,
        "window_right": right if right >= 0 and not causal else None,
        "chunk": chunk if chunk > 0 else None,
        "soft_cap": cap if cap > 0 else None,
        "q_scale": descales[0] if q.itemsize == 1 else None,
        "k_scale": descales[1] if k.itemsize == 1 else None,
        "v_scale": descales[2] if v.itemsize == 1 else None,
        **batch,
        **options,
    }
    if qv is not None:
        # That makes it MLA, whose latents are `v` and whose RoPE keys are `k`.
        arguments.update(q=_rows(qv), q_rope=q, k=v, k_rope=k, v=None, values_in_keys=True)
        arguments.update(cache_dtype=v.dtype, rope_cache_dtype=k.dtype, value_cache_dtype=None)
        arguments.update(head_size=q.shape[-1] + qv.shape[-1])
    out = empty_result(v.shape[-1], q)
    if not returns_lse:
        call("attend", arguments, {"out": out})
        return out
    lse = q.new_empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=torch.float32)
    call("attend", arguments, {"out": out, "lse": lse.transpose(-1, -2)})
    return out, lse


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Any:  # noqa: ANN401
    """Attention over `[requests, len, heads, size]`. With `return_attn_probs` it gives `(out, lse)`."""
    _refuse_dropout(dropout_p)
    _require_rank(4, q=q, k=k, v=v, qv=qv)
    return _forward(
        {"requests": q.shape[0], "queries": q.shape[1], "slots": k.shape[1]},
        (q, k, v, qv),
        (q_descale, k_descale, v_descale),
        (softmax_scale, causal, window_size, attention_chunk, softcap),
        {"sinks": sinks, "alibi_slopes": alibi_slopes},
        return_attn_probs,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Any:  # noqa: ANN401
    """Attention over sequences that are packed into `[tokens, heads, size]`."""
    _refuse_dropout(dropout_p)
    _require_rank(3, q=q, k=k, v=v, qv=qv)
    batch = dict(
        requests=cu_seqlens_q.numel() - 1,
        queries=q.shape[0],
        query_indptr=cu_seqlens_q,
        query_lens=seqused_q,
        slots=k.shape[0],
        key_indptr=cu_seqlens_k,
        key_lens=seqused_k,
    )
    return _forward(
        batch,
        (q, k, v, qv),
        (q_descale, k_descale, v_descale),
        (softmax_scale, causal, window_size, attention_chunk, softcap),
        {"sinks": sinks, "alibi_slopes": alibi_slopes},
        return_attn_probs,
    )


def _rope(
    angles: tuple[Tensor, Tensor, bool], starts: Tensor, tokens: Tensor, indptr: Tensor | None, advances: bool
) -> Rope:
    """RoPE for tokens that follow each request's start, or that all stay there."""
    cos, sin, interleaved = angles
    numbers = torch.arange(tokens.shape[:-2].numel(), device=tokens.device)
    if indptr is None:
        requests, steps = numbers // max(tokens.shape[1], 1), numbers % max(tokens.shape[1], 1)
    else:
        requests = torch.bucketize(numbers, indptr[1:-1], right=True)
        steps = torch.where(numbers < indptr[-1], numbers - indptr[requests], 0)
    positions = starts[requests] + steps * int(advances)
    # Only the rows in use are joined. A position that the table lacks stays one, for the write to report.
    rows = positions.clamp(0, cos.shape[0] - 1)
    table = torch.cat([cos[rows], sin[rows]], dim=-1)
    table = table.float() if table.itemsize == 1 else table
    return Rope(table, torch.where(rows == positions, numbers, numbers.numel()), interleaved)


def _turned(q: Tensor, rope: Rope) -> Tensor:
    """A write that stores no key."""
    tokens, nowhere = _rows(q).flatten(0, -3), q.new_empty((0, 1, 1, q.shape[-1]))
    skipped, out = torch.full(tokens.shape[:1], -1, device=q.device), q.new_empty(q.shape)
    Cache(nowhere, nowhere.clone()).write(
        tokens[:, :1], tokens[:, :1], skipped, q=tokens, q_out=out.flatten(0, -3), rope=rope
    )
    return out


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
) -> Any:  # noqa: ANN401
    """Attention over a dense or paged cache, after appending any `k` and `v` to it in place.

    With `return_softmax_lse` it gives `(out, lse, None, None)`: there are no buffers of splits to show.
    """
    _require_rank(4, k_cache=k_cache, v_cache=v_cache)
    _require_rank(4 if cu_seqlens_q is None else 3, q=q, qv=qv)
    _require_rank(4 if cu_seqlens_k_new is None else 3, k=k, v=v)
    _require_rank(2, page_table=page_table, rotary_cos=rotary_cos, rotary_sin=rotary_sin)
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise InvalidError("k: new keys need `v` and `cache_seqlens`")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise InvalidError("rotary_cos: RoPE needs `rotary_sin` and new keys")

    _refuse_fp8_with(qv, q, k_cache, v_cache)

    requests = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.numel() - 1
    capacity = k_cache.shape[1] * (1 if page_table is None else page_table.shape[1])
    page_table = None if page_table is None else _rows(page_table)
    if cache_seqlens is None:
        cache_seqlens = capacity
    if not isinstance(cache_seqlens, Tensor):
        cache_seqlens = torch.full((requests,), cache_seqlens, dtype=torch.int32, device=q.device)

    def batch(tokens: Tensor, indptr: Tensor | None, key_lens: Tensor) -> BatchFields:
        return dict(
            requests=requests,
            queries=tokens.shape[-3],
            query_indptr=indptr,
            slots=k_cache.shape[1] if page_table is None else None,
            key_lens=key_lens,
            page_table=page_table,
            rows=cache_batch_idx,
            first_slots=cache_leftpad,
        )

    key_lens = cache_seqlens
    if k is not None and v is not None:
        key_lens = cache_seqlens + (k.shape[1] if cu_seqlens_k_new is None else cu_seqlens_k_new.diff())
        rope = None
        if rotary_cos is not None and rotary_sin is not None:
            angles = (rotary_cos, rotary_sin, rotary_interleaved)
            starts = cache_seqlens if rotary_seqlens is None else rotary_seqlens
            # A window that covers everything counts as none.
            queries = max_seqlen_q if cu_seqlens_q is not None and max_seqlen_q else q.shape[-3]
            is_local = 0 <= window_size[0] < capacity - 1 or 0 <= window_size[1] < queries - 1
            advances = causal or is_local or attention_chunk > 0
            if q.numel():
                q = _turned(q, _rope(angles, starts, q, cu_seqlens_q, advances))
            if k.numel():
                rope = _rope(angles, starts, k, cu_seqlens_k_new, True)
        new_k, new_v = _rows(k).flatten(0, -3), _rows(v).flatten(0, -3)
        # New tokens in fp8 are codes already.
        k_scale, v_scale = (
            descale if cache.itemsize == 1 and new.itemsize > 1 else None
            for cache, new, descale in ((k_cache, k, k_descale), (v_cache, v, v_descale))
        )
        slots = Batch(**batch(k, cu_seqlens_k_new, key_lens))
        Cache(k_cache, v_cache).write(new_k, new_v, slots, rope=rope, k_scale=k_scale, v_scale=v_scale)

    result = _forward(
        batch(q, cu_seqlens_q, key_lens),
        (q, k_cache, v_cache, qv),
        (q_descale, k_descale, v_descale),
        (softmax_scale, causal, window_size, attention_chunk, softcap),
        {"sinks": sinks, "alibi_slopes": alibi_slopes},
        return_softmax_lse,
    )
    return (*result, None, None) if return_softmax_lse else result


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges `[splits, requests, len, heads, size]` results. Their log-sum-exps lack the last axis."""
    if out is None:
        out = out_partial.new_empty(out_partial.shape[1:], dtype=out_dtype)
    return merge(out_partial.unbind(), lse_partial.unbind(), out=out)


def get_scheduler_metadata(*_arguments: object, **_keywords: object) -> None:
    """Each call balances its own work on the device, so there is none."""
