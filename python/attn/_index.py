"""What chooses the keys of sparse attention."""

import torch
from torch import Tensor

from ._cache import Cache
from ._call import call, fields
from ._native import InvalidError
from ._problem import Batch


def _new_lists(rows: Tensor, entries: int) -> dict[str, Tensor]:
    if entries < 1 or rows.ndim == 0:
        raise InvalidError(
            f"entries: got {entries} for shape {tuple(rows.shape)}, expected some, for some rows"
        )
    count = rows.shape[0]
    return {
        "lists": rows.new_empty((count, entries), dtype=torch.int32),
        "list_lens": rows.new_empty(count, dtype=torch.int32),
    }


def index(
    batch: Batch, q: Tensor, weights: Tensor, cache: Cache, entries: int, *, scores: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The positions of each token's best `entries` keys by DeepSeek V3.2's indexer, and how many there are.

    `q` is `[tokens, heads, size]` in e4m3, and `weights` `[tokens, heads]` in float32.
    Any `scores` are written too.
    """
    chosen = _new_lists(q, entries)
    inputs = {"q": q, "weights": weights, **cache.tensors(), **fields(batch)}
    call("index", inputs, {"scores": scores, **chosen})
    return chosen["lists"], chosen["list_lens"]


def top_k(scores: Tensor, entries: int, lens: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The columns of each row's greatest scores, in rising order and then -1; and how many there are."""
    chosen = _new_lists(scores, entries)
    call("top_k", {"scores": scores, "lens": lens}, chosen)
    return chosen["lists"], chosen["list_lens"]
