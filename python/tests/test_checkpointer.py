"""Models and optimizers, under each kind of parallelism, judged by the losses with which a job goes on."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from jobs import network, on_ranks, sharded, train, weights, whole
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.parallel import DistributedDataParallel

from restitch_checkpoint import Checkpointer, RestitchError, Shard


def tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def grid(*names):
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=names)


def fsdp_over_tp(model):
    mesh = grid("dp", "tp")
    return sharded(tensor_parallel(model, mesh["tp"]), mesh=mesh["dp"])


LAYOUTS = {
    "none": lambda model: model,
    "ddp": DistributedDataParallel,
    "fsdp": sharded,
    "tp": lambda model: tensor_parallel(model, init_device_mesh("cpu", (dist.get_world_size(),))),
    "hsdp": lambda model: sharded(model, mesh=grid("replicate", "shard")),
    "fsdp over tp": fsdp_over_tp,
}


def job(layout, seed):
    model = LAYOUTS[layout](network(seed))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.05 + seed, betas=(0.8, 0.9))}


def go_on(state, first=2, count=3):
    optimizer = state["optimizer"]
    return train(state["model"], optimizer if isinstance(optimizer, list) else [optimizer], first, count)


@pytest.mark.parametrize(("ranks", "layouts"), [(2, ["fsdp", "tp", "ddp", "none"]), (4, ["hsdp", "fsdp over tp"])])
def test_a_run_passes_through_every_layout(tmp_path, ranks, layouts):
    wanted = on_ranks(1, lambda _: go_on(job("none", 0), 0, 2 * len(layouts) + 2))[0]

    def main(_):
        losses = []
        with Checkpointer(tmp_path, keep=2, sync=False) as checkpointer:
            for seed, layout in enumerate([*layouts, layouts[0]]):
                state = job(layout, seed)
                done = checkpointer.load(state).iteration if checkpointer.can_resume() else 0
                losses += go_on(state, done, 2)
                (checkpointer.save_async if seed % 2 else checkpointer.save)(state, iteration=done + 2)
        return losses

    assert on_ranks(ranks, main)[0] == pytest.approx(wanted, abs=1e-5)
    assert len(list(tmp_path.iterdir())) == 3


def test_torch_loads_ours_and_we_load_torchs(tmp_path):
    def scheduled(seed):
        state = job("fsdp", seed)
        return state | {"scheduler": torch.optim.lr_scheduler.MultiStepLR(state["optimizer"], [1, 4])}

    def as_torch_has_it(state):
        model, optimizer = get_state_dict(state["model"], state["optimizer"])
        return {"model": model, "optimizer": optimizer, "scheduler": state["scheduler"]}

    def main(_):
        state = scheduled(0)
        go_on(state, 0, 2)
        state["scheduler"].step()
        dcp.save(as_torch_has_it(state), checkpoint_id=tmp_path / "named")
        dcp.save(state, checkpoint_id=tmp_path / "numbered")
        with Checkpointer(tmp_path / "run", sync=False) as checkpointer:
            checkpointer.save(state, iteration=2)
            fresh = [scheduled(seed) for seed in (1, 2, 3)]
            checkpointer.load(fresh[0], source=tmp_path / "named")
            checkpointer.load(fresh[1], source=tmp_path / "numbered")
        loaded = as_torch_has_it(fresh[2])
        dcp.load(loaded, checkpoint_id=tmp_path / "run" / "iter_0000002")
        model, optimizer = fresh[2]["model"], fresh[2]["optimizer"]
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
        wanted = go_on(state)
        for each in fresh:
            assert go_on(each) == wanted and each["scheduler"].last_epoch == 1
        for each in fresh[:2]:  # dcp.load adds each milestone once more, as a string.
            assert each["scheduler"].state_dict() == state["scheduler"].state_dict()

    on_ranks(2, main)


def test_fsdp1_is_refused_as_a_module_and_resumes_through_get_state_dict(tmp_path):
    class Wrapper(FullyShardedDataParallel):
        pass

    class Job:
        def __init__(self, seed):
            self.model = Wrapper(network(seed), device_id=torch.device("cpu"))
            self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.05 + seed)

        def state_dict(self):
            return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))

        def load_state_dict(self, state):
            model, optimizer = state["model"], state["optimizer"]
            set_state_dict(self.model, self.optimizer, model_state_dict=model, optim_state_dict=optimizer)

    def begin(_):
        first = Job(0)
        go_on(vars(first), 0, 2)
        with Checkpointer(tmp_path, sync=False) as checkpointer:
            with pytest.raises(RestitchError, match=r'"model".*\(FSDP1\).*fully_shard.*get_state_dict'):
                checkpointer.save(vars(first), iteration=2)
            checkpointer.save_async(first, iteration=2)
        return go_on(vars(first))

    def resume(_):
        fsdp1, fsdp2 = Job(1), job("fsdp", 2)
        with Checkpointer(tmp_path) as checkpointer:
            checkpointer.load(fsdp1)
            checkpointer.load(fsdp2)
        for state in (vars(fsdp1), fsdp2):
            assert go_on(state) == pytest.approx(wanted, abs=1e-5)

    wanted = on_ranks(2, begin)[0]
    on_ranks(3, resume)


def test_several_optimizers_and_rank_0_reading_for_all(tmp_path):
    def two(seed):
        model = sharded(network(seed))
        matrices, vectors = ([it for it in model.parameters() if it.ndim == ndim] for ndim in (2, 1))
        optimizers = [torch.optim.SGD(matrices, 0.1 + seed, momentum=0.9), torch.optim.NAdam(vectors, 0.02 + seed)]
        return {"model": model, "optimizer": optimizers, "extra_state": {"rank": None}}

    def begin(rank):
        state = two(0) | {"extra_state": {"rank": rank}}
        go_on(state, 0, 2)
        with Checkpointer(tmp_path, sync=False) as checkpointer:
            checkpointer.save(state, iteration=2)
        return go_on(state)

    def resume(rank):
        with Checkpointer(tmp_path if rank == 0 else tmp_path / "elsewhere", memory=1024) as checkpointer:
            for seed, communicator in enumerate(["point-to-point", "broadcast"], 1):
                state = two(seed)
                result = checkpointer.load(state, readers="first", communicator=communicator)
                assert result.extra_state.missing_ranks == [2]
                assert state["extra_state"] == {"rank": rank if rank < 2 else None}
                assert go_on(state) == pytest.approx(wanted, abs=1e-6)

    wanted = on_ranks(2, begin)[0]
    on_ranks(3, resume)


def test_shards_of_every_shape(tmp_path):
    full = torch.arange(600 * 7, dtype=torch.float32).view(600, 7)

    def main(rank):
        strided = [_StridedShard(0, split_factor=3)]
        mesh = init_device_mesh("cpu", (2,))
        halves = [Shard(full[at : at + 150], full.shape, (at, 0)) for at in (150 * rank, 300 + 150 * rank)]
        saved = {"a": distribute_tensor(full, mesh, strided), "b": halves, "c": full.t(), "d": full.bfloat16()}
        columns = torch.zeros(600, 7)
        fresh = {
            "a": Shard(columns[:, 3 * rank : 3 + 4 * rank], full.shape, (0, 3 * rank)),
            "b": distribute_tensor(torch.zeros(600, 7), mesh, strided),
            "c": torch.zeros(600, 7).t(),
            "d": torch.zeros(600, 7),
        }
        with Checkpointer(tmp_path, sync=False, memory=4096) as checkpointer:
            for save in (checkpointer.save, checkpointer.save_async):
                save({"model": saved}, iteration=1)
                checkpointer.load({"model": fresh}, cast=True)
                assert torch.equal(fresh["a"].tensor, full[:, 3 * rank : 3 + 4 * rank])
                assert torch.equal(whole(fresh["b"]), full) and torch.equal(fresh["c"], full.t())
                assert torch.equal(fresh["d"], full.bfloat16().float())
                for tensor in (columns, fresh["b"], fresh["c"], fresh["d"]):
                    tensor.zero_()

    on_ranks(2, main)


@pytest.fixture
def checkpointer(tmp_path):
    with Checkpointer(tmp_path, sync=False) as made:
        yield made


def test_a_release_starts_a_lora_run(checkpointer):
    def adapted():
        model = network(1)
        model[0] = nn.ModuleDict({"base_layer": model[0], "lora_A": nn.Linear(5, 2, bias=False)})
        return {"model": model, "optimizer": torch.optim.AdamW(model[0]["lora_A"].parameters())}

    base = job("none", 0)
    go_on(base)
    for iteration in ("release", 3):
        checkpointer.save(base, iteration=iteration)
        state = adapted()
        result = checkpointer.load(state)
        assert result.release == (iteration == "release") and "model.0.lora_A.weight" in result.missing
        assert torch.equal(state["model"][0]["base_layer"].weight, base["model"][0].weight)
        assert not state["optimizer"].state and state["optimizer"].param_groups[0]["lr"] == 0.001


def test_an_optimizer_that_does_not_fit_changes_nothing(checkpointer):
    model = network(0)
    groups = [{"params": model[0].parameters(), "lr": 0.5}, {"params": model[2].parameters()}]
    saved = {"model": model, "optimizer": torch.optim.AdamW(groups)}
    go_on(saved)
    checkpointer.save(saved, iteration=3)
    fresh = network(1)
    before = weights(fresh)
    for optimizer, message in [
        (torch.optim.AdamW(fresh[:3].parameters()), "in one group, and were saved with different values"),
        (torch.optim.AdamW(fresh[2:].parameters()), "optimizer.state.4.weight.*does not have it"),
        (torch.optim.SGD(fresh[2].parameters()), "momentum"),
        (torch.optim.AdamW(network(2).parameters()), "in no module of the state"),
    ]:
        with pytest.raises(RestitchError, match=message):
            checkpointer.load({"model": fresh, "optimizer": optimizer})
        assert weights(fresh) == before and not optimizer.state
    checkpointer.save({"model": model}, iteration=4)
    with pytest.raises(RestitchError, match="optimizer.param_groups.*does not have it"):
        checkpointer.load(job("none", 1))


def test_wrappers_ties_and_a_modules_extra_state(checkpointer):
    class Counted(nn.Linear):
        calls = 0

        def get_extra_state(self):
            return {"calls": self.calls}

        def set_extra_state(self, state):
            self.calls = state["calls"]

    def tied(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(Counted(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 5))
        model[2].weight = model[0].weight
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=torch.tensor(0.1 + seed))}

    saved, fresh = tied(0), tied(1)
    go_on(saved)
    saved["model"][0].calls = 7
    checkpointer.save(saved | {"model": torch.compile(saved["model"])}, iteration=3)
    assert checkpointer.load(fresh).unused == []
    assert fresh["model"][0].calls == 7 and fresh["model"][1].num_batches_tracked == 3
    assert go_on(fresh) == go_on(saved)
