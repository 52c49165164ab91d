"""Other libraries' kernels, at their defaults.

A peer plans for a batch, untimed, and gives the call to time, or None if it cannot run the workload.
"""

import functools
from collections.abc import Callable

from inputs import Batch, Call
from workloads import Workload

from . import flash, infer, ours, rocm, vendor

PEERS: dict[str, Callable[[Batch], Call | None]] = {
    "fa2": functools.partial(vendor.pytorch, ["FLASH_ATTENTION"]),
    "fa3_fwd": flash.fa3_fwd,
    "fa3_vllm": flash.fa3_vllm,
    "fa4": flash.fa4,
    "flashmla": flash.flashmla,
    "cudnn": vendor.cudnn_attention,
    "flashinfer_fa2": infer.mma,
    "flashinfer_fa3": infer.wgmma,
    "flashinfer_batch": infer.persistent,
    "flashinfer_xqa": infer.xqa,
    "sdpa": functools.partial(vendor.pytorch, ["FLASH_ATTENTION", "EFFICIENT_ATTENTION"]),
    "aiter": rocm.attention,
    "attn_python": ours.package,
}


def passes_options(peer: str, work: Workload) -> bool:
    """Whether our call of this peer passes on all the workload's options."""
    if work.window_left >= 0 or work.sinks or work.soft_cap:
        return peer == "fa3_vllm"
    return peer in ("cudnn", "sdpa") or not work.bias
