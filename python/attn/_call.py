"""The way into the native module: directly, or under `torch.compile` through an operator."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import torch
from torch import Tensor

from . import _native

Device: TypeAlias = torch.device | str | int
Split: TypeAlias = tuple[dict[str, Tensor], dict[str, object]]

# NVFP4 is held as bytes.
TYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "f32",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.uint8: "nvfp4",
}


# A GPU reads these from the start of a word.
_IN_WORDS = frozenset({"mask", "bias", "relative_bias", "distance_bias", "alibi_slopes", "sinks"})


def fields(record: object) -> dict[str, object]:
    """Those that are given."""
    # `torch.compile` cannot follow `vars`.
    named = {name: getattr(record, name) for name in type(record).__annotations__ if name != "_"}
    return {name: value for name, value in named.items() if value is not None and value is not False}


def split(arguments: Mapping[str, object]) -> Split:
    """The tensors, and the other arguments that are given."""
    tensors: dict[str, Tensor] = {}
    options: dict[str, object] = {}
    for name, value in arguments.items():
        if value is None:
            continue
        # Asking whether a number is a tensor is slow.
        if isinstance(value, (int, float)):
            options[name] = value
        elif isinstance(value, torch.dtype):
            options[name] = TYPE_NAMES.get(value) or str(value)
        elif not isinstance(value, Tensor):
            options[name] = value
        elif not value.requires_grad:
            tensors[name] = value
        elif torch.is_grad_enabled():
            raise _native.UnsupportedError(f"{name}: attn has no gradients; call it under torch.no_grad()")
        else:
            tensors[name] = value.detach()
    return tensors, options


def current_queue(tensor: Tensor) -> int:
    if tensor.is_cuda:
        # The public way builds a Stream, which takes longer than a launch.
        return torch._C._cuda_getCurrentRawStream(tensor.get_device())
    return torch.get_num_threads()


def _launch(
    name: str, inputs: dict[str, Tensor], outputs: dict[str, Tensor], options: dict[str, object]
) -> Tensor | None:
    first = next(iter(inputs.values()))
    for grid in _IN_WORDS.intersection(inputs):
        if inputs[grid].data_ptr() % 4:
            inputs[grid] = inputs[grid].clone()

    def allocate(size: int) -> Tensor:
        return first.new_empty(size, dtype=torch.uint8)

    is_capturing = first.is_cuda and torch.cuda.is_current_stream_capturing()
    return _native.call(name, inputs, outputs, options, current_queue(first), is_capturing, allocate)


def _unpack(names: str, inputs: list[Tensor], outputs: list[Tensor], numbers: list[float]) -> Tensor | None:
    [name], input_names, output_names, number_names, words = (part.split() for part in names.split("|"))
    options: dict[str, object] = dict(zip(number_names, numbers, strict=True))
    options.update(zip(words[::2], words[1::2], strict=True))
    return _launch(
        name,
        dict(zip(input_names, inputs, strict=True)),
        dict(zip(output_names, outputs, strict=True)),
        options,
    )


def _call_operator(names: str, inputs: list[Tensor], outputs: list[Tensor], numbers: list[float]) -> None:
    _unpack(names, inputs, outputs, numbers)


def _plan_operator(names: str, inputs: list[Tensor], numbers: list[float]) -> Tensor:
    workspace = _unpack(names, inputs, [], numbers)
    return inputs[0].new_empty(0, dtype=torch.uint8) if workspace is None else workspace


def _outline_plan(names: str, inputs: list[Tensor], numbers: list[float]) -> Tensor:
    return inputs[0].new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.uint8)


_LIBRARY = torch.library.Library("attn", "DEF")
_TAGS = (torch.Tag.needs_exact_strides,)
_LIBRARY.define("call(str names, Tensor[] inputs, Tensor(a!)[] outputs, Scalar[] numbers) -> ()", tags=_TAGS)
_LIBRARY.define("plan(str names, Tensor[] inputs, Scalar[] numbers) -> Tensor", tags=_TAGS)
_LIBRARY.impl("call", _call_operator, "CompositeExplicitAutograd")
_LIBRARY.impl("plan", _plan_operator, "CompositeExplicitAutograd")
torch.library.register_fake("attn::call", lambda *_: None, lib=_LIBRARY)
torch.library.register_fake("attn::plan", _outline_plan, lib=_LIBRARY)


def call(
    name: str,
    arguments: Mapping[str, object],
    written: Mapping[str, Tensor | None],
    more: Split | None = None,
) -> Tensor | None:
    """Makes a call, and gives any workspace that it made. An argument that is None is not given."""
    (inputs, options), (outputs, others) = split(arguments), split(written)
    if more is not None:
        inputs.update(more[0])
        options.update(more[1])
    if not inputs or others:
        raise _native.InvalidError(f"{next(iter(others), name)}: got no tensor, expected one")
    if not torch.compiler.is_compiling():
        return _launch(name, inputs, outputs, options)

    numbers = {name: value for name, value in options.items() if not isinstance(value, str)}
    words = [f"{name} {value}" for name, value in options.items() if isinstance(value, str)]
    names = "|".join([" ".join(part) for part in ([name], list(inputs), list(outputs), list(numbers), words)])
    if name == "plan":
        return torch.ops.attn.plan(names, list(inputs.values()), list(numbers.values()))
    return torch.ops.attn.call(names, list(inputs.values()), list(outputs.values()), list(numbers.values()))


def load_tuning(table: str | os.PathLike[str], device: Device = "cuda") -> None:
    """Uses a table that `attn tune` wrote. It must come before the first call on that GPU."""
    for warning in _native.load_tuning(torch.empty(1, device=device), Path(table).read_bytes()):
        warnings.warn(warning, stacklevel=2)


def check_faults(device: Device = "cuda") -> None:
    """Waits for the current stream, and raises `FaultError` if a kernel has met a bad entry."""
    probe = torch.empty(1, device=device)
    _native.check_faults(probe, current_queue(probe))
