"""A model's attention, and a step's requests."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Config:
    """What is the same in every step. `dtype` is that of the queries; uint8 stands for an NVFP4 cache."""

    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_size: int
    _: KW_ONLY
    value_size: int | None = None
    values_in_keys: bool = False
    page_size: int = 1
    cache_dtype: torch.dtype | None = None
    value_cache_dtype: torch.dtype | None = None
    rope_cache_dtype: torch.dtype | None = None
    token_scales: bool = False
    shuffled: bool = False
    grouped: bool = False
    scale: float | None = None
    causal: bool = False
    window_left: int | None = None
    window_right: int | None = None
    chunk: int | None = None
    soft_cap: float | None = None
    lse_base_two: bool = False
    batch_invariant: bool = False
    fp8_products: bool = False
    list_entries: int | None = None
    block_queries: int | None = None
    block_keys: int | None = None


@dataclass(frozen=True, eq=False)
class Batch:
    """The requests of a step. The host reads none of its tensors, which are int32 or int64.

    `queries` counts the tokens of each request, or with `query_indptr` those of all. The keys are:

    - in pages, given `page_table` and `key_lens`; or `page_ids`, `key_indptr` and `last_page_lens`;
    - packed into `slots` tokens, given `key_indptr` and perhaps `key_lens`;
    - in a row of `slots` for each request, of which it may use only `key_lens`;
    - or with `lists_of_slots`, wherever `key_lists` point in the cache.
    """

    requests: int
    queries: int
    _: KW_ONLY
    query_indptr: Tensor | None = None
    query_lens: Tensor | None = None
    slots: int | None = None
    key_lens: Tensor | None = None
    key_indptr: Tensor | None = None
    page_table: Tensor | None = None
    page_ids: Tensor | None = None
    last_page_lens: Tensor | None = None
    rows: Tensor | None = None
    first_slots: Tensor | None = None
    spans: Tensor | None = None
    causal_offset: int | Tensor | None = None
    key_offset: int | Tensor | None = None
    key_stride: int | None = None
    lists_of_slots: bool = False
