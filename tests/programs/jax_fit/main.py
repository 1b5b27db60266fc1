"""Fits a line with jit, grad, vmap and pytrees of its own classes."""

import pickle
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Params(NamedTuple):
    weight: jax.Array
    bias: jax.Array


def predict(params, x):
    return x @ params.weight + params.bias


def loss(params, x, y):
    predictions = jax.vmap(predict, in_axes=(None, 0))(params, x)
    return jnp.mean((predictions - y) ** 2)


@dataclass(frozen=True)
class Settings:
    rate: float = 0.1


@partial(jax.jit, static_argnames="settings")
def update(params, x, y, settings):
    gradients = jax.grad(loss)(params, x, y)
    return jax.tree.map(lambda value, slope: value - settings.rate * slope, params, gradients)


KEY = jax.random.key(0)


def main():
    x = jax.random.normal(KEY, (16, 3))
    y = x @ jnp.array([1.0, 2.0, 3.0]) + 0.5
    params = Params(jnp.zeros(3), jnp.zeros(()))
    for _ in range(5):
        params = update(params, x, y, Settings())
    jnp.save("weight.npy", params.weight)
    with open("params.pkl", "wb") as file:
        pickle.dump(params, file)
    return params, jax.device_count()


if __name__ == "__main__":
    print(f"result: {main()}")
