"""Checks a config file against a schema, and uses a resolver of its own."""

from dataclasses import dataclass
from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf


@dataclass
class Schema:
    width: int = 1
    hidden: int = 1


ConfigStore.instance().store(name="schema", node=Schema)
OmegaConf.register_new_resolver("double", lambda number: 2 * number)


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    Path("hidden.txt").write_text(f"{cfg.hidden}\n")
    print(f"result: {OmegaConf.to_object(cfg)}")


if __name__ == "__main__":
    main()
