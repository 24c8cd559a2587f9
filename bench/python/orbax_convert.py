"""An Orbax checkpoint, and the usual way from there to safetensors: restore it, then save it."""

import time

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors import safe_open
from safetensors.numpy import save_file

SHAPE = (4096, 4096)


def kernel(index: int) -> np.ndarray:
    return np.random.default_rng(index).standard_normal(SHAPE, np.float32) * np.float32(0.02)


def make(folder: str, layers: int) -> None:
    """67 MB a layer, with Orbax's defaults (OCDBT and zstd), cut over the devices by rows and by columns in turn."""
    mesh = Mesh(np.array(jax.devices()), ("model",))
    cuts = [NamedSharding(mesh, PartitionSpec(*axes)) for axes in (("model", None), (None, "model"))]
    tree = {f"layer_{index}": jax.device_put(kernel(index), cuts[index % 2]) for index in range(layers)}
    ocp.PyTreeCheckpointer().save(f"{folder}/checkpoint", tree)


def restore_and_save(source: str, output: str, layers: int) -> float:
    """Restores straight into numpy, which spares Orbax a copy from the devices."""
    start = time.perf_counter()
    arguments = {f"layer_{index}": ocp.RestoreArgs(restore_type=np.ndarray) for index in range(layers)}
    save_file(ocp.PyTreeCheckpointer().restore(source, restore_args=arguments), output)
    return time.perf_counter() - start


def check(output: str, layers: int) -> None:
    with safe_open(output, "numpy") as file:
        assert len(file.keys()) == layers
        for index in range(layers):
            assert np.array_equal(file.get_tensor(f"layer_{index}"), kernel(index))
