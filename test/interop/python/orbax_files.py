"""Real Orbax, on a mesh of four CPU devices."""

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def round_trip(ours, theirs):
    """Restores `ours` with each matrix cut 2 by 2 where it divides, and saves the result as `theirs`."""
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model"))

    def target(leaf):
        if not isinstance(leaf, np.ndarray) or leaf.dtype.itemsize == 8:
            return leaf
        axes = [name if length % 2 == 0 else None for name, length in zip(mesh.axis_names, leaf.shape, strict=False)]
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, PartitionSpec(*axes)))

    wanted = jax.tree.map(target, ocp.PyTreeCheckpointer().restore(ours))
    arguments = ocp.checkpoint_utils.construct_restore_args(wanted)
    tree = ocp.PyTreeCheckpointer().restore(ours, item=wanted, restore_args=arguments)
    ocp.PyTreeCheckpointer().save(theirs, tree)
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    return max(len({str(shard.index) for shard in array.addressable_shards}) for array in arrays)
