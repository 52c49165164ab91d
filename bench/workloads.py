"""The workloads and the method of `attn bench`, as `attn workloads` prints them."""

import json
import math
import subprocess
from dataclasses import dataclass
from typing import Any

from timing import Method, Pace


@dataclass(frozen=True)
class Workload:
    """A workload of attention, in the terms that peers use."""

    q_lens: list[int]
    kv_lens: list[int]
    heads: int
    kv_heads: int
    size: int
    values: int
    mla: bool
    page: int  # 0: keys are contiguous
    causal: bool
    fp8: bool
    bias: int  # the extent of a relative bias
    window_left: int  # -1: no window
    sinks: bool
    input_copies: int

    @classmethod
    def parse(cls, printed: dict[str, Any]) -> "Workload":
        own = printed["attention"]
        return cls(
            q_lens=own["q_lens"],
            kv_lens=own["kv_lens"],
            heads=own["heads"],
            kv_heads=own["kv_heads"],
            size=own["head_size"],
            values=own["value_size"],
            mla=own["values_in_keys"],
            page=own["page_size"] or 0,
            causal=own["causal"],
            fp8=own["cache_type"] == "E4M3",
            bias=own["relative_bias"] or 0,
            window_left=-1 if own["window_left"] is None else own["window_left"],
            sinks=own["sinks"],
            input_copies=printed["input_copies"],
        )

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(self.size)

    @property
    def rope(self) -> int:
        """In MLA, the elements of a key that follow its value."""
        return self.size - self.values

    @property
    def uniform(self) -> bool:
        return len(set(self.q_lens)) == 1

    @property
    def decode(self) -> bool:
        return max(self.q_lens) == 1

    @property
    def plain(self) -> bool:
        return not (self.mla or self.fp8 or self.bias)

    @property
    def slots(self) -> list[int]:
        """Each request's keys, rounded up to whole pages."""
        return [length + -length % (self.page or 1) for length in self.kv_lens]


def read(attn: str, names: list[str], groups: set[str]) -> tuple[Method, list[tuple[str, Workload | None]]]:
    """The method, and the named workloads or else those of `groups`. One of another group has only a name."""
    answer = subprocess.run([attn, "workloads", *names], stdout=subprocess.PIPE, check=False)
    if answer.returncode:
        raise SystemExit(answer.returncode)
    printed = json.loads(answer.stdout)
    method = printed["method"]
    return Method(Pace(**method["gpu"]), Pace(**method["cpu"]), method["least_launches"]), [
        (workload["name"], Workload.parse(workload) if workload["group"] in groups else None)
        for workload in printed["workloads"]
        if names or workload["group"] in groups
    ]
