"""Builds a model from config groups, and writes its score into Hydra's folder for the run."""

import json
import logging
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.utils import instantiate, to_absolute_path

log = logging.getLogger(__name__)


@hydra.main(version_base=None, config_path="conf", config_name="config")
def main(cfg):
    points = json.loads(Path(to_absolute_path(cfg.data)).read_text())
    model = instantiate(cfg.model)
    score = sum(model.predict(x) for x in points)
    log.info("The score of %s is %s", type(model).__name__, score)
    Path("score.txt").write_text(f"{score}\n")
    run = HydraConfig.get()
    print(f"result: {run.job.name} {run.runtime.choices.model} {score}")


if __name__ == "__main__":
    main()
