"""The calls for a GPU, on the emulator, to which host memory is device memory."""

import ctypes
import os

import pytest
import torch
from plain import DEVICE, assert_close, attention, ints, randn
from test_serving import CACHES, CONFIG, expected_layer, layer, prompts

import attn
from attn import _native
from attn.flash_attn_interface import flash_attn_combine, flash_attn_varlen_func

pytestmark = pytest.mark.skipif(
    DEVICE != "cpu" or not os.environ.get("ROCM_PATH"), reason="needs the emulator: cargo xtask test"
)
ROCM, STREAM = 10, 32


class OnGpu:
    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack_device__(self):
        return ROCM, 0

    def __dlpack__(self, stream, **_):
        assert stream == -1
        capsule = self.tensor.__dlpack__()
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        # The device follows the address of the data.
        ctypes.c_int32.from_address(pointer(capsule, b"dltensor") + 8).value = ROCM
        return capsule


@pytest.fixture(autouse=True)
def on_gpu(monkeypatch):
    native = _native.call

    def call(name, inputs, outputs, options, *_):
        inputs, outputs = (
            {name: OnGpu(tensor) for name, tensor in part.items()} for part in (inputs, outputs)
        )
        workspace = native(
            name,
            inputs,
            outputs,
            options,
            STREAM,
            False,
            lambda size: OnGpu(torch.full([size], 255, dtype=torch.uint8)),
        )
        return workspace and workspace.tensor

    monkeypatch.setattr(_native, "call", call)


def test_layers_share_a_plan_and_report_a_bad_page():
    batch, cache, angles = prompts(), CACHES["interleaved"](), randn(6, 32)
    plan = attn.plan(CONFIG, batch, "cpu")
    for qkv in randn(2, 9, 8, 32):
        assert_close(layer(plan, batch, cache, qkv, angles), expected_layer(qkv, angles))
    cache.copy_pages(ints(0), ints(2))
    assert torch.equal(cache.v[2], qkv[3:7, 6:])

    batch.page_table[0, 0] = 6
    out = attn.attend(CONFIG, batch, qkv[:, :4], cache)
    assert out[:3].isnan().all() and out[3:].isfinite().all()
    with pytest.raises(attn.FaultError, match="page"):
        _native.check_faults(OnGpu(out), STREAM)
    with pytest.raises(attn.InvalidError, match="in use"):
        _native.load_tuning(OnGpu(out), b"")


def test_views_that_start_anywhere():
    q, k, v = randn(11, 61, dtype=torch.bfloat16)[:, 1:].unflatten(1, (4, 15)).split([2, 1, 1], dim=1)
    sinks = randn(4, dtype=torch.bfloat16)[1:3]
    out = flash_attn_varlen_func(q, k, v, ints(0, 4, 11), ints(0, 4, 11), 7, 7, causal=True, sinks=sinks)
    assert_close(out[4:], attention(q[4:], k[4:], v[4:], causal=True, sinks=sinks)[0])


def test_combine():
    outs, lses = randn(3, 2, 3, 4, 16), randn(3, 2, 3, 4)
    assert_close(flash_attn_combine(outs, lses)[0], (lses.softmax(0)[..., None] * outs).sum(0))
