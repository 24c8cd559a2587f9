"""examples/fsdp2.py, killed again and again."""

import contextlib
import itertools
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from jobs import on_ranks

EXAMPLE = Path(__file__).parents[2] / "examples" / "fsdp2.py"
STEPS, SAVE_EVERY = 60, 2


def forked(folder, ranks, kill_after=None, delay=0.0):
    """The losses by step. Each rank is killed `delay` seconds after it has done `kill_after` steps."""
    log = folder.with_suffix(".log")
    log.write_text("")

    def main(rank):
        done = itertools.count(1)

        def report(step, loss):
            if rank == 0:
                with log.open("a") as file:
                    file.write(f"step {step} loss {loss!r}\n")
            if next(done) == kill_after:
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()

        train = runpy.run_path(str(EXAMPLE))["train"]
        train.__globals__["report"] = report
        try:
            train(str(folder), STEPS, SAVE_EVERY)
        except Exception:
            if kill_after is None:
                raise
            os.kill(os.getpid(), signal.SIGKILL)  # The other rank's death came first.

    on_ranks(ranks, main, may_die=kill_after is not None)
    return losses_in(log.read_text())


def under_torchrun(folder, kill_after=None):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    flags = [f"--dir={folder}", f"--steps={STEPS}", f"--save-every={SAVE_EVERY}"]
    losses = {}
    with subprocess.Popen([sys.executable, *launch, EXAMPLE, *flags], stdout=subprocess.PIPE, text=True) as torchrun:
        for line in torchrun.stdout:
            losses |= losses_in(line)
            if line.startswith("step") and len(losses) == kill_after:
                for worker in children_of(torchrun.pid):
                    os.killpg(worker, signal.SIGKILL)  # Each leads a process group, which torchrun too would kill.
                torchrun.kill()
    assert torchrun.returncode == (0 if kill_after is None else -signal.SIGKILL)
    return losses


def children_of(parent):
    found = []
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(file.read_text().rpartition(")")[2].split()[1]) == parent:
                found.append(int(file.parent.name))
    return found


def losses_in(text):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+) loss (\S+)\n", text)}


def test_it_always_resumes(tmp_path):
    wanted = forked(tmp_path / "unbroken", 2)
    run = tmp_path / "run"
    lives = [forked(run, 2, step, delay) for step, delay in [(2, 0.005), (4, 0.02), (3, 0), (2, 0.05)]]
    lives += [under_torchrun(run, kill_after=4), under_torchrun(run, kill_after=5)]
    for before, losses in zip([{0: None}, *lives], lives, strict=False):
        # Only a save that had not been handed over is lost.
        assert max(before) - SAVE_EVERY < min(losses) <= max(before) + 1
        assert losses == {step: wanted[step] for step in losses}
    elsewhere = forked(run, 3)
    assert min(elsewhere) > max(lives[-1]) - SAVE_EVERY and max(elsewhere) == STEPS
    assert elsewhere == pytest.approx({step: wanted[step] for step in elsewhere}, abs=1e-4)
    kept = [f"iter_{step:07}" for step in (56, 58, 60)]
    assert sorted(os.listdir(run)) == [*kept, "latest_checkpointed_iteration.txt"]
