"""Attention, in one call or by a plan, and the merge of partial results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

import torch
from torch import Tensor
from typing_extensions import Unpack

from ._cache import Cache
from ._call import Device, Split, call, current_queue, fields, split
from ._native import InvalidError
from ._problem import Batch, Config

MOST_MERGED = 16


class Options(TypedDict, total=False):
    """What may differ from layer to layer. `out` and `lse` are written, and true in `mask` shows a key."""

    out: Tensor | None
    lse: Tensor | None
    q_rope: Tensor | None
    mask: Tensor | None
    tree_mask: Tensor | None
    bias: Tensor | None
    relative_bias: Tensor | None
    distance_bias: Tensor | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    key_lists: Tensor | None
    key_list_lens: Tensor | None
    q_scale: float | Tensor | None
    k_scale: float | Tensor | None
    v_scale: float | Tensor | None


OPTIONS = frozenset(Options.__annotations__)


def empty_result(value_size: int, q: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return q.new_empty(
        (*q.shape[:-1], value_size), dtype=dtype or (torch.bfloat16 if q.itemsize == 1 else None)
    )


def value_size_of(config: Config) -> int:
    return config.head_size if config.value_size is None else config.value_size


def _problem_of(config: Config, batch: Batch) -> Split:
    return split({**fields(config), **fields(batch)})


def _attend(
    name: str,
    config: Config,
    problem: Split,
    q: Tensor,
    cache: Cache,
    options: Options,
    workspace: Tensor | None = None,
) -> Tensor:
    for option in options:
        if option not in OPTIONS:
            raise TypeError(f"got an unexpected keyword argument '{option}'")
    if cache.shuffled != config.shuffled or cache.grouped != config.grouped:
        raise InvalidError(
            f"cache: got shuffled={cache.shuffled} and grouped={cache.grouped}, expected the config's"
        )
    out = options.get("out")
    if out is None:
        out = empty_result(value_size_of(config), q)
    arguments = {"q": q, **cache.tensors(), **options, "out": None, "lse": None}
    call(name, arguments, {"out": out, "lse": options.get("lse"), "workspace": workspace}, problem)
    return out


def attend(config: Config, batch: Batch, q: Tensor, cache: Cache, **options: Unpack[Options]) -> Tensor:
    """Plans and runs. `q` is `[tokens, heads, size]`, or if uniform `[requests, len, heads, size]`."""
    return _attend("attend", config, _problem_of(config, batch), q, cache, options)


def warm_up(config: Config, batch: Batch, q: Tensor, cache: Cache, **options: Unpack[Options]) -> None:
    """Compiles the kernels for batches of any size with these kinds of tensors, as a capture needs."""
    _attend("warm_up", config, _problem_of(config, batch), q, cache, options)


def _stream_of(tensor: Tensor) -> int | None:
    return current_queue(tensor) if tensor.is_cuda and not torch.compiler.is_compiling() else None


@dataclass(frozen=True, eq=False)
class Plan:
    """What `plan` gives. Its runs write its memory, so order them as you would writes to one tensor."""

    _config: Config
    _problem: Split
    _workspace: Tensor
    _stream: int | None

    @property
    def config(self) -> Config:
        return self._config

    def run(self, q: Tensor, cache: Cache, **options: Unpack[Options]) -> Tensor:
        """One layer's attention."""
        workspace = self._workspace
        if _stream_of(workspace) not in (None, self._stream):
            workspace.record_stream(torch.cuda.current_stream(workspace.device))
        return _attend("run", self._config, self._problem, q, cache, options, workspace)


def plan(config: Config, batch: Batch, device: Device) -> Plan:
    """Balances a step's work on the device, for all layers. The batch's tensors must then stay unchanged."""
    nothing, problem = torch.empty(0, dtype=torch.uint8, device=device), _problem_of(config, batch)
    workspace = call("plan", {"device": nothing}, {}, problem)
    return Plan(config, problem, nothing if workspace is None else workspace, _stream_of(nothing))


def merge(
    outs: Sequence[Tensor], lses: Sequence[Tensor], *, out: Tensor | None = None, lse_base_two: bool = False
) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp over all keys, from those over each part of them."""
    if not outs or len(outs) != len(lses):
        raise InvalidError(f"lses: got {len(lses)} for {len(outs)} outs, expected as many, and at least one")
    first = outs[0]
    if out is None:
        out = first.new_empty(first.shape)
    if len(outs) > MOST_MERGED:
        groups = [
            merge(
                outs[at : at + MOST_MERGED],
                lses[at : at + MOST_MERGED],
                out=first.new_empty(first.shape, dtype=torch.float32),
                lse_base_two=lse_base_two,
            )
            for at in range(0, len(outs), MOST_MERGED)
        ]
        outs, lses = [group[0] for group in groups], [group[1] for group in groups]
        return merge(outs, lses, out=out, lse_base_two=lse_base_two)
    lse = first.new_empty(first.shape[:-1], dtype=torch.float32)
    parts = {
        f"{name}[{n}]": part
        for name, parts in (("outs", outs), ("lses", lses))
        for n, part in enumerate(parts)
    }
    call("merge", {**parts, "lse_base_two": lse_base_two}, {"out": out, "lse": lse})
    return out, lse
