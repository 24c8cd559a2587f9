"""Makes a case of test/fixtures/paddle with an earlier Paddle, such as 2.6.2 or 3.0.0: python THIS_FILE FOLDER"""

import json
import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_support import describe_state, on_ranks


def work(rank):
    random = np.random.default_rng(0).random
    wholes = {
        key: paddle.to_tensor(random(shape, "float32")) for key, shape in {"rows": (4, 3), "columns": (3, 6)}.items()
    }
    shared = {"half": paddle.to_tensor(random(5, "float32")).astype("bfloat16"), "scalar": paddle.to_tensor(2.5)}
    mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    parts = {
        key: dist.shard_tensor(whole, mesh, [dist.Shard(axis)]) for axis, (key, whole) in enumerate(wholes.items())
    }
    folder = Path(sys.argv[1]) / f"release-{paddle.__version__}"
    dist.save_state_dict(parts | shared, str(folder / "checkpoint"))
    if rank == 0:
        about = "Metadata under the old module, with no global_shape."
        header = {"about": about, "producer": f"paddlepaddle {paddle.__version__}", "path": "checkpoint"}
        expected = header | describe_state(wholes | shared)
        (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    on_ranks(2, work)
