"""Importing this lets a Hugging Face model take `attn_implementation="attn"`."""

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask, sdpa_mask

from ._attention import Options, attend
from ._cache import Cache
from ._native import UnsupportedError
from ._problem import Batch, Config

_TAKES_SDPA: dict[type, bool] = {}


def _supports_sdpa(config: type, model: type[PreTrainedModel]) -> bool:
    if model.config_class is config:
        return model._supports_sdpa
    return any(_supports_sdpa(config, kind) for kind in model.__subclasses__())


@torch.compiler.assume_constant_result
def _is_like_sdpa(config: type) -> bool:
    """Other models expect a mask to add, and no causality without it."""
    if config not in _TAKES_SDPA:
        _TAKES_SDPA[config] = _supports_sdpa(config, PreTrainedModel)
    return _TAKES_SDPA[config]


def mask(
    *,
    q_length: int,
    kv_length: int,
    config: object = None,
    allow_is_causal_skip: bool = True,
    **keywords: object,
) -> Tensor | None:
    """Padding, windows, chunks and packing as a mask, whose hidden tiles are skipped; or None.

    With None, causal queries are the last of their keys. That is not so in a static cache that has room left.
    """
    if not _is_like_sdpa(type(config)):
        return eager_mask(
            q_length=q_length, kv_length=kv_length, **{**keywords, "allow_is_bidirectional_skip": False}
        )
    may_skip = allow_is_causal_skip and q_length in (1, kv_length)
    return sdpa_mask(q_length=q_length, kv_length=kv_length, allow_is_causal_skip=may_skip, **keywords)


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    **keywords: object,
) -> tuple[Tensor, None]:
    """From `[requests, heads, len, size]` to `[requests, len, heads, size]`."""
    if dropout:
        raise UnsupportedError(f"dropout: got {dropout}, but attn has none; call the model's eval()")
    for name in ("indices", "block_indices"):
        if keywords.get(name) is not None:
            raise UnsupportedError(f"{name}: this interface takes no chosen keys; attn.attend does")
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    q, k, v = (
        (tensor if tensor.stride(-1) == 1 else tensor.contiguous()).transpose(1, 2)
        for tensor in (query, key, value)
    )
    options: Options = {"sinks": sinks if s_aux is None else s_aux, "bias": position_bias}
    if attention_mask is not None and attention_mask.dtype == torch.bool:
        options["mask"] = attention_mask
    elif attention_mask is not None:
        options["bias"] = attention_mask if position_bias is None else attention_mask + position_bias
    if is_causal is None:
        is_causal = getattr(module, "is_causal", _is_like_sdpa(type(getattr(module, "config", None))))
    config = Config(
        q.dtype,
        q.shape[2],
        k.shape[2],
        q.shape[3],
        value_size=v.shape[3],
        scale=scaling,
        causal=bool(is_causal) and attention_mask is None,
        soft_cap=softcap or None,
    )
    return attend(config, Batch(q.shape[0], q.shape[1], slots=k.shape[1]), q, Cache(k, v), **options), None


AttentionInterface.register("attn", attention)
AttentionMaskInterface.register("attn", mask)
