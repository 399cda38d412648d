"""Checks that need a real process group. They share one torchrun, which is slow to start."""

import sys
from itertools import islice
from pathlib import Path

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader

import sprucfluo_like as sf

from ..support.data import byte_ids
from ..support.models import tiny_model
from ..support.streams import plain

NUMBERS = sf.from_iterable(range(100))


def everyones(value, group=None):
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def steps(loader, count, group=None):
    batches = [(loader.info.step, batch) for batch in islice(loader, count * loader.batches_per_step)]
    return sorted((step, x) for part in everyones(batches, group) for step, batch in part for x in batch)


def endless():
    return sf.mix({"a": (NUMBERS.seeded_shuffle(0, 9).cycle(), 1), "b": (NUMBERS.drop(50).cycle(), 2)})


def check_even_ends(folder, pair):
    lopsided = NUMBERS.filter(lambda x: x % 3 == 0 or x < 8).map(lambda x: {"input_ids": [x] * (2 + x % 4)})
    loader, model = sf.Loader(lopsided, 1, global_batch_size=6), tiny_model()
    batches = list(loader)
    assert everyones(len(batches)) == [34] * 3
    assert sum(everyones(sum(len(batch.info.samples) for batch in batches))) == 39
    assert loader.counters(gather=True)["left_out"] == {"filtered": 61}
    for step, expected in enumerate(sf.Loader(lopsided, global_batch_size=6, lanes=3, rank=0, world_size=1)):
        own = batches[2 * step : 2 * step + 2]
        loss = sum(model(**batch, num_items_in_batch=batch.info.loss_divisor).loss.item() for batch in own)
        assert sum(everyones(loss)) / 3 == pytest.approx(model(**expected).loss.item(), rel=1e-5)
    assert everyones(len(list(sf.Loader(lopsided, 2, drop_last=True)))) == [1] * 3


def check_a_failure_ends_all_ranks(folder, pair):
    loader = sf.Loader(NUMBERS.map(lambda x: 1 // (x - 31)).cycle(), 2)
    error, message = (ZeroDivisionError, "zero") if dist.get_rank() == 1 else (sf.DataError, "rank 1 failed at step 5")
    with pytest.raises(error, match=message):
        list(loader)
    assert loader.step == 5
    with pytest.raises(sf.DataError, match="no such file"):
        list(sf.Loader(sf.load_corpus("/no/such/file") if dist.get_rank() == 2 else NUMBERS, 2))


def check_ranks_that_disagree(folder, pair):
    loader = sf.Loader(endless(), 2)
    loader.set_weights({"a": 1 + dist.get_rank()})
    with pytest.raises(sf.StateError, match="the ranks differ"):
        next(iter(loader))


def check_distributed_checkpoints(folder, pair):
    def make(group=None):
        return sf.Loader(endless(), 2, global_batch_size=12, group=group, collate_fn=list)

    loader = make()
    steps(loader, 3)
    loader.set_weights({"a": 9}, 12)
    dcp.save({"loader": loader}, checkpoint_id=folder / "object")
    dcp.async_save({"loader": loader}, checkpoint_id=folder / "async").result()
    dcp.save({"loader": loader.gather_state_dict()}, checkpoint_id=folder / "gathered")
    own = loader.state_dict()
    dcp.save({"loader": own}, checkpoint_id=folder / "own")
    expected = steps(loader, 14)
    for name in ("object", "async", "gathered"):
        if dist.get_rank() < 2:
            dcp.load({"loader": (smaller := make(pair))}, checkpoint_id=folder / name, process_group=pair)
            assert (steps(smaller, 14, pair), smaller.lanes) == (expected, 3)
    if dist.get_rank() < 2:
        dcp.save({"loader": smaller}, checkpoint_id=folder / "pair", process_group=pair)
    dist.barrier()
    dcp.load({"loader": (larger := make())}, checkpoint_id=folder / "pair")
    assert steps(larger, 3) == steps(loader, 3)
    template = {"loader": larger.state_dict()}
    dcp.load(template, checkpoint_id=folder / "own")
    assert template["loader"] == own
    larger.load_state_dict(own)
    assert steps(larger, 14) == expected


def check_a_group_without_a_cpu_back_end(folder, pair):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
        assert len(list(sf.Loader(NUMBERS, 5))) == 7
        if dist.get_rank() < 2:
            assert len(list(sf.Loader(NUMBERS, 5, group=pair))) == 10


def check_validation(folder, pair):
    def rows(letter):
        return sf.from_iterable([letter * n + "xyz" for n in range(9)]).then(sf.tokenize_and_group_texts, byte_ids, 7)

    pipe, model = sf.mix({"a": (rows("a"), 1), "b": (rows("b"), 1)}).take(13), tiny_model()
    alone = sf.ValidationSet(pipe, 2, rank=0, world_size=1).evaluate(model)
    assert (alone.by_source.keys(), alone.tokens) == ({"a", "b"}, 78)
    assert sf.ValidationSet(pipe, 2).evaluate(model) == alone
    assert dist.get_rank() == 2 or sf.ValidationSet(pipe, 2, group=pair).evaluate(model) == alone


def check_bare_pipes(folder, pair):
    for options in ({}, {"num_workers": 2}, {"num_workers": 1, "multiprocessing_context": "spawn"}):
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("RANK")  # The process group alone must do.
            patch.delenv("WORLD_SIZE")
            seen = plain(list(DataLoader(sf.PipeDataset(NUMBERS), batch_size=None, **options)))
        assert sorted(x for part in everyones(seen) for x in part) == list(range(100))
    twice = prepare_data_loader(DataLoader(sf.PipeDataset(NUMBERS)), None, 3, dist.get_rank(), dispatch_batches=False)
    with pytest.raises(ValueError, match="Accelerate would shard it again"):
        list(twice)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    first_two = dist.new_group([0, 1])
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check(Path(sys.argv[1]), first_two)
            dist.barrier()
            print("passed", name, flush=True)
    dist.destroy_process_group()
