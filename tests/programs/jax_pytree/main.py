"""Registers a class as a pytree, and gives a function a derivative of its own."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclass
class Layer:
    weight: jax.Array
    name: str = field(metadata={"static": True})


@jax.custom_jvp
def softplus(x):
    return jnp.log1p(jnp.exp(x))


@softplus.defjvp
def softplus_jvp(primals, tangents):
    (x,), (tangent,) = primals, tangents
    return softplus(x), tangent * jax.nn.sigmoid(x)


@jax.jit
def energy(layer):
    return softplus(layer.weight).sum()


def main():
    layer = Layer(jnp.arange(3.0), "first")
    return jax.grad(energy)(layer)


if __name__ == "__main__":
    print(f"result: {main()}")
