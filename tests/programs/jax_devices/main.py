"""Shards an array over two CPU devices, in double precision, and scans over it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def step(total, row):
    return total + row.sum(), total


def main():
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_enable_x64", True)
    mesh = Mesh(np.array(jax.devices()), ("batch",))
    rows = jnp.arange(8.0).reshape(4, 2) / 3
    sharded = jax.device_put(rows, NamedSharding(mesh, PartitionSpec("batch")))
    total, _ = jax.lax.scan(step, 0.0, jax.jit(jnp.sin)(sharded))
    return len(sharded.addressable_shards), float(total), np.asarray(sharded)


if __name__ == "__main__":
    shards, total, rows = main()
    print(f"result: {shards} {total} {rows.tolist()}")
