"""Keys and values, and writes to them."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from . import _native
from ._call import TYPE_NAMES, Device, call, fields, split
from ._problem import Batch, Config


@dataclass(frozen=True, eq=False)
class Norm:
    """RMSNorm over each head."""

    weight: Tensor | None
    epsilon: float


@dataclass(frozen=True, eq=False)
class Rope:
    """A row of `table` has a position's cosines, then its sines. `positions` default to the batch's."""

    table: Tensor
    positions: Tensor | None = None
    interleaved: bool = False


def _is_pool_with_scales(pool: Tensor) -> bool:
    is_shaped = pool.ndim == 4 and pool.shape[2] == 1 and pool.shape[3] > 4 and pool.shape[3] % 4 == 0
    return is_shaped and pool.itemsize == 1 and pool[:1].is_contiguous()


@dataclass(frozen=True, eq=False)
class Cache:
    """One layer's keys and values: `[pages or requests, slots, kv_heads, size]`, with any strides."""

    k: Tensor
    v: Tensor | None = None
    _: KW_ONLY
    k_rope: Tensor | None = None
    k_token_scales: Tensor | None = None
    v_token_scales: Tensor | None = None
    shuffled: bool = False
    grouped: bool = False
    scales_in_pages: bool = False

    def __post_init__(self) -> None:
        if self.scales_in_pages and not _is_pool_with_scales(self.k):
            raise _native.InvalidError(
                f"pool: got shape {tuple(self.k.shape)}, expected contiguous pages of bytes, in whole words"
            )

    @staticmethod
    def allocate(config: Config, pages: int, device: Device) -> "Cache":
        """All the tensors that `config` needs, with unspecified contents."""
        dtypes = {name: dtype for dtype, name in TYPE_NAMES.items()}
        outline = _native.outline_cache(split(fields(config))[1], pages, config.shuffled)
        tensors = {
            name: torch.empty_strided(shape, strides, dtype=dtypes[dtype], device=device)
            for name, dtype, shape, strides in outline
        }
        return Cache(**tensors, shuffled=config.shuffled, grouped=config.grouped)

    @staticmethod
    def with_scales_in_pages(pool: Tensor) -> "Cache":
        """An indexer's cache, from `[pages, page_size, 1, size + 4]` bytes: in a page, keys then scales."""
        return Cache(pool, scales_in_pages=True)

    def tensors(self) -> dict[str, Tensor | None]:
        # `torch.compile` cannot write to views of two types, unless it sees them made.
        if self.scales_in_pages:
            pages, page_size, _, row = self.k.shape
            keys, words = self.k.flatten(1).split([page_size * (row - 4), page_size * 4], dim=1)
            return {
                "k": keys.view(torch.float8_e4m3fn).view(pages, page_size, 1, row - 4),
                "k_token_scales": words.view(torch.float32)[..., None],
            }
        scales = {"k_token_scales": self.k_token_scales, "v_token_scales": self.v_token_scales}
        # Engines keep the grouped layout as bytes.
        k = self.k.view(torch.float8_e4m3fn) if self.grouped and self.k.dtype == torch.uint8 else self.k
        return {"k": k, "v": self.v, "k_rope": self.k_rope, **scales}

    def write(
        self,
        k: Tensor,
        v: Tensor | None,
        slots: Tensor | Batch,
        *,
        q: Tensor | None = None,
        q_out: Tensor | None = None,
        q_norm: Norm | None = None,
        k_norm: Norm | None = None,
        rope: Rope | None = None,
        q_scale: float | Tensor | None = None,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
        power_of_two_scales: bool = False,
    ) -> Tensor | None:
        """Stores `[tokens, kv_heads, size]` keys and values, or MLA's latents and RoPE keys, or keys alone.

        They go to the listed `slots`, of which negative ones are skipped, or to the end of each request of a
        batch. The result is `q` after its own norm, RoPE and scale.
        """
        if q is not None and q_out is None:
            q_out = torch.empty_like(q, memory_format=torch.contiguous_format)
        arguments: dict[str, object] = {"new_k": k, "new_v": v, "q": q, "shuffled": self.shuffled}
        arguments.update({"grouped": self.grouped, "power_of_two_scales": power_of_two_scales})
        arguments.update({"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale})
        arguments.update(fields(slots) if isinstance(slots, Batch) else {"slot_list": slots})
        for name, part in (("q_norm", q_norm), ("k_norm", k_norm), ("rope", rope)):
            if part is not None:
                arguments.update({f"{name}.{field}": value for field, value in fields(part).items()})
        call("write", arguments, {**self.tensors(), "q_out": q_out})
        return q_out

    def copy_pages(self, source: Tensor, target: Tensor) -> None:
        """Copies page `source[i]` over `target[i]`. None may be written twice, or both read and written."""
        call("copy_pages", {"source": source, "target": target}, self.tensors())
