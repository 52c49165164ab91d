"""Both distributed calls on Gloo, or on NCCL with a rank for each GPU, against one process's result."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from plain import DEVICE, assert_close, attention, ints, randn

import attn
from attn.distributed import decode, prefill, shard, zigzag

SINKS, SLOPES = [0.5, -1, 2, 0], [0.5, 0.1, 0.02, 0.3]
SCORES = [
    ({"causal": True}, {"causal": True}),
    ({"causal": True, "window_left": 5}, {"causal": True, "window": (5, -1), "sinks": SINKS}),
    ({"window_left": 3, "window_right": 6, "lse_base_two": True}, {"window": (3, 6), "sinks": SINKS}),
    (
        {"causal": True, "chunk": 8, "soft_cap": 2.0},
        {"causal": True, "chunk": 8, "cap": 2.0, "slopes": SLOPES},
    ),
]


def options(meant):
    return {"sinks": meant.get("sinks"), "alibi_slopes": meant.get("slopes")}


def check_prefill(config, meant, lens, group):
    q, k, v = randn(sum(lens), 4, 16), randn(sum(lens), 2, 16), randn(sum(lens), 2, 16)
    requests = zip(q.split(lens), k.split(lens), v.split(lens), strict=True)
    expected, own = torch.cat([attention(*request, **meant)[0] for request in requests]), zigzag(lens, group)
    assert_close(prefill(config, lens, q[own], k[own], v[own], group, **options(meant)), expected[own])


def check_decode(config, meant, lens, group):
    config, table = replace(config, page_size=4), torch.randperm(30).view(3, 10)
    q, k, v = randn(3, 4, 16), randn(sum(lens), 2, 16), randn(sum(lens), 2, 16)
    cache = attn.Cache(*torch.full((2, 30, 4, 2, 16), torch.nan))
    step = attn.Batch(3, 1, page_table=table, key_lens=ints(*lens))
    cache.write(k, v, shard(replace(step, queries=sum(lens), query_indptr=ints(0, *lens).cumsum(0)), group))
    out = decode(attn.plan(config, shard(step, group), DEVICE), q, cache, group, **options(meant))
    for request, (keys, values) in enumerate(zip(k.split(lens), v.split(lens), strict=True)):
        assert_close(out[request], attention(q[request, None], keys, values, **meant)[0][0])


def on_rank(rank, ranks, store):
    torch.set_default_device(DEVICE)
    if DEVICE != "cpu":
        torch.cuda.set_device(rank)
    dist.init_process_group(
        "gloo" if DEVICE == "cpu" else "nccl", init_method=store, rank=rank, world_size=ranks
    )
    torch.set_num_threads(1)
    last_two = dist.new_group(list(range(ranks))[-2:])
    for group in [None, last_two][: 2 if rank >= ranks - 2 else 1]:
        torch.manual_seed(0)
        for settings, meant in SCORES:
            config = attn.Config(torch.float32, 4, 2, 16, **settings)
            meant = {
                name: torch.tensor(given) if isinstance(given, list) else given
                for name, given in meant.items()
            }
            # A single token leaves every shard but one empty.
            for lens in ([37, 0, 1, 16], [1]):
                check_prefill(config, meant, lens, group)
            for lens in ([37, 1, 16], [1, 1, 1]):
                check_decode(config, meant, lens, group)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 4] if DEVICE == "cpu" else [torch.cuda.device_count()])
def test_ranks_together_equal_one_process(ranks, tmp_path):
    torch.multiprocessing.start_processes(
        on_rank, (ranks, (tmp_path / "store").as_uri()), ranks, start_method="spawn"
    )
