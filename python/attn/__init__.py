"""Attention kernels for LLM inference, on PyTorch's CUDA, ROCm and CPU tensors."""

from ._attention import Options, Plan, attend, merge, plan, warm_up
from ._cache import Cache, Norm, Rope
from ._call import check_faults, load_tuning
from ._index import index, top_k
from ._native import Error, FaultError, InvalidError, UnsupportedError
from ._problem import Batch, Config

__all__ = [
    "Batch",
    "Cache",
    "Config",
    "Error",
    "FaultError",
    "InvalidError",
    "Norm",
    "Options",
    "Plan",
    "Rope",
    "UnsupportedError",
    "attend",
    "check_faults",
    "index",
    "load_tuning",
    "merge",
    "plan",
    "top_k",
    "warm_up",
]
