"""A failure anywhere is an exception on every rank, and leaves nothing behind."""

import os
import resource
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from jobs import is_running, on_ranks, sidecar_of, wait_until

from restitch_checkpoint import Checkpointer, RestitchError, Shard

TRACKER = "latest_checkpointed_iteration.txt"


def rows(rank, value, length=8):
    return {"model": {"w": Shard(torch.full((1, length), float(value)), (2, length), (rank, 0))}}


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


class Hooked:
    def __init__(self, hook):
        self.hook = hook

    def state_dict(self):
        self.hook()
        return {}

    def load_state_dict(self, _):
        pass


def test_one_ranks_mistake_is_raised_on_all_and_the_job_goes_on(tmp_path):
    def main(rank):
        memfds = sum("memfd" in os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())
        with Checkpointer(tmp_path, sync=False) as checkpointer:
            for extra, message in [
                ({"broken": Hooked(lambda: 1 / (1 - rank))}, "division by zero"),
                ({"position": rank}, "differs between ranks 0 and 1. Put it in `extra_state`"),
                ({"rng": torch.Generator().manual_seed(rank)}, "differs between ranks 0 and 1"),
            ]:
                with pytest.raises((RestitchError, ZeroDivisionError), match=message):
                    checkpointer.save(rows(rank, 1) | extra, iteration=1)
            with pytest.raises(RestitchError, match="rank 0 called can_resume while rank 1 called save"):
                checkpointer.save(rows(rank, 1), iteration=1) if rank else checkpointer.can_resume()
            future = checkpointer.save_async(rows(rank, 1), iteration=1)
            assert future.result() is None and (tmp_path / TRACKER).read_text() == "1"
        assert not is_running(sidecar_of(checkpointer))
        assert sum("memfd" in os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()) == memfds
        assert "memfd:restitch" not in Path("/proc/self/maps").read_text()

    on_ranks(2, main)
    assert listing(tmp_path) == ["iter_0000001", TRACKER]


def test_a_failure_in_the_background_is_raised_once(tmp_path):
    def main(rank):
        with Checkpointer(tmp_path, sync=False) as checkpointer:
            if rank == 1:
                resource.prlimit(sidecar_of(checkpointer), resource.RLIMIT_FSIZE, (2**16, 2**16))
            with pytest.raises(RestitchError, match="failed on rank 1: the file is too large"):
                checkpointer.save_async(rows(rank, 1, 2**16), iteration=1).result()
            checkpointer.save_async(rows(rank, 1, 2**16), iteration=2)
            with pytest.raises(RestitchError, match="iteration 2 failed on rank 1"):
                checkpointer.can_resume()
            checkpointer.save(rows(rank, 1), iteration=3)

    on_ranks(2, main)
    assert listing(tmp_path) == ["iter_0000003", TRACKER]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_sidecar_that_dies_in_the_background(tmp_path, victim):
    def main(rank):
        with Checkpointer(tmp_path, sync=False) as checkpointer:
            # The victim is far from done with its part when it is killed.
            own = {f"w{rank}": torch.zeros(2**25 if rank == victim else 1)}
            route = checkpointer._ranks.route

            def dying(operation, *rest):
                if rank == victim and operation == "the end of save_async":
                    os.kill(sidecar_of(checkpointer), signal.SIGKILL)
                return route(operation, *rest)

            checkpointer._ranks.route = dying
            with pytest.raises(RestitchError, match="killed by signal 9" if rank == victim else "it stopped before"):
                checkpointer.save_async({"model": own}, iteration=1).result()
            with pytest.raises(RestitchError, match="killed by signal 9"):
                checkpointer.can_resume()
        dist.barrier()
        with Checkpointer(tmp_path, sync=False) as checkpointer:
            checkpointer.save(rows(rank, 1), iteration=2)

    on_ranks(2, main)
    assert listing(tmp_path) == ["iter_0000002", TRACKER]


@pytest.mark.parametrize("victim", ["sidecar", "rank"])
def test_a_death_in_the_middle_of_a_call(tmp_path, victim):
    def main(rank):
        with Checkpointer(tmp_path / "run", sync=False) as checkpointer:
            (tmp_path / str(sidecar_of(checkpointer))).touch()
            pid = sidecar_of(checkpointer) if victim == "sidecar" else os.getpid()
            state = rows(rank, 1) | {"hook": Hooked(lambda: rank == 1 and os.kill(pid, signal.SIGKILL))}
            with pytest.raises(RestitchError, match="killed by signal 9" if victim == "sidecar" else "rank has died"):
                checkpointer.save(state, iteration=1)
        return "raised"

    assert on_ranks(2, main, may_die=True) == ["raised", "raised" if victim == "sidecar" else None]
    wait_until(lambda: not any(is_running(name) for name in listing(tmp_path)))


def test_a_save_outlives_its_trainers_and_a_restart_waits_for_it(tmp_path):
    def killed(rank):
        checkpointer = Checkpointer(tmp_path / "run")
        (tmp_path / str(sidecar_of(checkpointer))).touch()
        checkpointer.save_async(rows(rank, 5, 2**24), iteration=5)
        if rank == 1:
            os.kill(sidecar_of(checkpointer), signal.SIGSTOP)
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    assert on_ranks(2, killed, may_die=True) == [None, None]
    sidecars = [int(name) for name in listing(tmp_path) if name.isdigit()]
    state = {"model": {"w": torch.zeros(2, 2**24)}}
    with Checkpointer(tmp_path / "run") as checkpointer:
        route = checkpointer._ranks.route

        def waking(*arguments):
            for pid in filter(is_running, sidecars):
                os.kill(pid, signal.SIGCONT)
            return route(*arguments)

        checkpointer._ranks.route = waking
        assert checkpointer.can_resume() and checkpointer.load(state).iteration == 5
    assert (state["model"]["w"] == 5).all()
    wait_until(lambda: not any(map(is_running, sidecars)))
    assert listing(tmp_path / "run") == ["iter_0000005", TRACKER]
