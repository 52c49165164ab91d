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

    @staticmethod
    def allocate(config: Config, pages: int, device: Device) -> "Cache":
        """All the tensors that `config` needs, with unspecified contents."""
        dtypes = {name: dtype for dtype, name in TYPE_NAMES.items()}
        outline = _native.outline_cache(split(fields(config))[1], pages, config.shuffled)
        tensors = {
            name: torch.empty_strided(shape, strides, dtype=dtypes[dtype], device=device)
            for name, dtype, shape, strides in outline
        }
        return Cache(**tensors, shuffled=config.shuffled)

    def tensors(self) -> dict[str, Tensor | None]:
        scales = {"k_token_scales": self.k_token_scales, "v_token_scales": self.v_token_scales}
        return {"k": self.k, "v": self.v, "k_rope": self.k_rope, **scales}

    def write(
        self,
        k: Tensor,
        v: Tensor,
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
    ) -> Tensor | None:
        """Stores `[tokens, kv_heads, size]` keys and values, or MLA's latents and RoPE keys, in one launch.

        They go to the listed `slots`, of which negative ones are skipped, or to the end of each request of a
        batch. The result is `q` after its own norm, RoPE and scale.
        """
        if q is not None and q_out is None:
            q_out = torch.empty_like(q, memory_format=torch.contiguous_format)
        arguments: dict[str, object] = {"new_k": k, "new_v": v, "q": q, "shuffled": self.shuffled}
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
