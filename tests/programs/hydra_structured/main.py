"""Composes a structured config, and passes it to the function that does the work."""

from dataclasses import dataclass, field
from enum import Enum

from hydra import compose, initialize
from hydra.core.config_store import ConfigStore
from hydra.utils import instantiate
from omegaconf import OmegaConf


class Rounding(Enum):
    DOWN = 0
    UP = 1


@dataclass
class Rate:
    _target_: str = "fractions.Fraction"
    numerator: int = 1
    denominator: int = "${steps}"


@dataclass
class Config:
    steps: int = 4
    rounding: Rounding = Rounding.DOWN
    rate: Rate = field(default_factory=Rate)


ConfigStore.instance().store(name="config", node=Config)


def main(cfg):
    OmegaConf.save(cfg, "used.yaml", resolve=True)
    return instantiate(cfg.rate), cfg.rounding is Rounding.UP, OmegaConf.to_object(cfg)


if __name__ == "__main__":
    with initialize(version_base=None):
        cfg = compose("config", overrides=["steps=8", "rounding=UP"])
    print(f"result: {main(cfg)}")
