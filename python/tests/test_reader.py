import fractions

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import restitch_checkpoint as rc

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def load_everything(reader):
    state = {}
    _load_state_dict(state, reader, planner=_EmptyStateDictLoadPlanner(), no_dist=True)
    return state


def test_it_gives_what_torchs_own_reader_does(fixtures):
    path = rc.open(fixtures / "dcp/fsdp2-llama-adamw/checkpoint").path
    ours, theirs = load_everything(rc.CheckpointReader(path)), load_everything(dcp.FileSystemReader(path))
    assert ours["optimizer"].pop("param_groups") == theirs["optimizer"].pop("param_groups")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("source", "published", "options"),
    [
        ("hf/gpt2-tied/checkpoint", "hf/gpt2-tied/checkpoint", {}),
        ("hf/qwen3-moe/checkpoint", "hf/qwen3-moe/checkpoint", {"names": "transformers"}),
        ("megatron/hf-pair-llama/checkpoint", "megatron/hf-pair-llama/hf", {"names": "transformers"}),
    ],
)
def test_a_model_gets_the_weights_that_transformers_loads(fixtures, source, published, options):
    from transformers import AutoModelForCausalLM

    expected = AutoModelForCausalLM.from_pretrained(fixtures / published).state_dict()
    reader = rc.CheckpointReader(fixtures / source, **options)
    bare, nested = ({name: torch.full_like(it, 9) for name, it in expected.items()} for _ in range(2))
    dcp.load(bare, storage_reader=reader)
    dcp.load({"model": nested}, storage_reader=reader)
    torch.testing.assert_close([bare, nested], [expected, expected], rtol=0, atol=0)


def test_a_zero_run_gives_its_masters_and_moments(fixtures, tmp_path):
    source = fixtures / "deepspeed/zero2_bf16_dp3/checkpoint"
    rc.convert(source, tmp_path / "dcp", to="dcp", sync=False)
    expected, state = (load_everything(dcp.FileSystemReader(tmp_path / "dcp")) for _ in range(2))
    expected, state = ({"model": it["model"], "optimizer": it["optimizer"]} for it in (expected, state))
    for tensor in [*state["model"].values(), *(t for it in state["optimizer"]["state"].values() for t in it.values())]:
        tensor.fill_(9)
    state["optimizer"]["param_groups"][0]["lr"] = None
    dcp.load(state, storage_reader=rc.CheckpointReader(source))
    assert state["optimizer"].pop("param_groups") == expected["optimizer"].pop("param_groups")
    torch.testing.assert_close(state, expected, rtol=0, atol=0)


def test_an_object_that_would_run_code_needs_trust(tmp_path):
    torch.save({"ratio": fractions.Fraction(1, 3)}, tmp_path / "state.pt")
    state, reader = {"ratio": None}, rc.CheckpointReader(tmp_path / "state.pt")
    with pytest.raises(CheckpointException, match="would run fractions.Fraction"):
        dcp.load(state, storage_reader=reader)
    with torch.serialization.safe_globals([fractions.Fraction]):
        dcp.load(state, storage_reader=reader)
    assert state["ratio"] == fractions.Fraction(1, 3)


WEIGHT = torch.arange(4 * 2**18, dtype=torch.float32).reshape(4, -1)


def load_columns(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2)
    weight = distribute_tensor(
        torch.zeros(WEIGHT.shape, dtype=torch.float64), init_device_mesh("cpu", (2,)), [Shard(1)]
    )
    dcp.load({"w": weight}, storage_reader=rc.CheckpointReader(folder / "sound.pt"))
    assert torch.equal(weight.full_tensor(), WEIGHT.double())
    with pytest.raises(CheckpointException, match="fail their checksum") as caught:
        dcp.load({"w": weight}, storage_reader=rc.CheckpointReader(folder / "flipped.pt"))
    assert len(caught.value.failures) == 1
    dist.destroy_process_group()


def test_one_rank_checks_a_range_of_which_each_reads_a_part(tmp_path):
    torch.save({"w": WEIGHT}, tmp_path / "sound.pt")
    data = bytearray((tmp_path / "sound.pt").read_bytes())
    data[len(data) // 3] ^= 1
    (tmp_path / "flipped.pt").write_bytes(data)
    torch.multiprocessing.spawn(load_columns, (tmp_path,), nprocs=2)
