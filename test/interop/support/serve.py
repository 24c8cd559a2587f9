"""The Python end of `pythonModule`: imports one file, then answers calls of its functions, one JSON line each."""

import gc
import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import traceback
from pathlib import Path


def join_group(rank, ranks, store):
    import torch.distributed as dist

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_SIZE=str(ranks))
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=ranks)
    return dist


def run_rank(module, request, rank, folder):
    try:
        group = join_group(rank, request["ranks"], folder / "store") if "ranks" in request else None
        result = getattr(module, request["name"])(**request["keywords"])
        if rank == 0:
            (folder / "result").write_text(json.dumps({"result": result}, allow_nan=False))
        if group:
            group.barrier()
    except BaseException:
        with (folder / "errors").open("a") as errors:
            errors.write(f"rank {rank}: {traceback.format_exc()}")
        sys.exit(1)


def first_failure(processes):
    """Waits until all have ended or one has failed, since the others would wait for it forever."""
    running = {process.sentinel: process for process in processes}
    while running:
        for sentinel in multiprocessing.connection.wait(running):
            process = running.pop(sentinel)
            process.join()
            if process.exitcode:
                return process.exitcode
    return None


def answer(module, request):
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory(prefix="restitch-call-") as name:
        folder = Path(name)
        ranks = range(request.get("ranks", 1))
        processes = [fork.Process(target=run_rank, args=(module, request, rank, folder)) for rank in ranks]
        for process in processes:
            process.start()
        try:
            status = first_failure(processes)
        finally:
            for process in processes:
                process.kill()
                process.join()
        if status is None:
            return (folder / "result").read_text()
        errors = folder / "errors"
        return json.dumps({"error": errors.read_text() if errors.exists() else f"a rank exited with {status}"})


def main(script):
    # Frameworks print, from C++ too. Keep the real stdout for replies, and send theirs to stderr.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that `answer` ends its ranks
    sys.path[0] = str(script.parent)
    module = importlib.import_module(script.stem)
    gc.freeze()  # or each fork's first collection would copy the whole heap
    for line in sys.stdin:
        print(answer(module, json.loads(line)), file=replies, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
