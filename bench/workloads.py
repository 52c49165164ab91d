"""The workloads and the method of `attn bench`, as `attn workloads` prints them."""

import json
import math
import subprocess
from dataclasses import dataclass, replace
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
    fp8: bool  # the cache
    shared_keys: int  # how many of each request's first keys are the same for all
    soft_cap: float  # 0: none
    relative_bias: int  # its extent
    bias: bool  # a tensor of heads x queries x keys
    documents: int  # the tokens of each, under a mask
    window_left: int  # -1: no window
    sinks: bool
    input_copies: int
    device_bytes: int  # about what all those copies take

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
            shared_keys=own["shared_pages"] * (own["page_size"] or 0),
            soft_cap=own["soft_cap"] or 0.0,
            relative_bias=own["relative_bias"] or 0,
            bias=own["bias"],
            documents=own["documents"] or 0,
            window_left=-1 if own["window_left"] is None else own["window_left"],
            sinks=own["sinks"],
            input_copies=printed["input_copies"],
            device_bytes=printed["input_copies"] * printed["bytes"] + (2 << 30),
        )

    def for_peers(self) -> list["Workload"]:
        """The calls that a peer makes in its place: with no ALiBi, and no merge after a shared prefix."""
        if self.documents:
            lens = [self.documents] * (sum(self.q_lens) // self.documents)
            return [replace(self, q_lens=lens, kv_lens=lens, documents=0)]
        if self.shared_keys:
            own = replace(self, kv_lens=[keys - self.shared_keys for keys in self.kv_lens], shared_keys=0)
            return [replace(own, q_lens=[sum(self.q_lens)], kv_lens=[self.shared_keys], causal=False), own]
        return [self]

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
        return not (self.mla or self.fp8 or self.relative_bias)

    @property
    def slots(self) -> list[int]:
        """Each request's keys, rounded up to whole pages."""
        return [length + -length % (self.page or 1) for length in self.kv_lens]


Named = tuple[str, Workload | None]


def read(attn: str, names: list[str], groups: set[str]) -> tuple[Method, list[Named]]:
    """The method, and the named workloads or else those of `groups`. One of another group has only a name."""
    answer = subprocess.run([attn, "workloads", *names], stdout=subprocess.PIPE, check=False)
    if answer.returncode:
        raise SystemExit(answer.returncode)

    def has_peers(workload: dict[str, Any]) -> bool:
        return workload["group"] in groups and workload["attention"]["query_type"] != "F32"

    printed = json.loads(answer.stdout)
    method = printed["method"]
    return Method(Pace(**method["gpu"]), Pace(**method["cpu"]), method["least_launches"]), [
        (workload["name"], Workload.parse(workload) if has_peers(workload) else None)
        for workload in printed["workloads"]
        if names or workload["group"] in groups
    ]
