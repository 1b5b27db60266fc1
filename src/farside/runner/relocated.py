"""The enclosure of an attempt that runs in a copy of its project, with no container around it."""

from __future__ import annotations

import os

from farside.model.attachments import Mount
from farside.runner.enclosure import Enclosure


class Relocated(Enclosure):
    def enter(self) -> None:
        launch, copy = self.launch, self.launch.copy
        assert copy is not None
        copy.unpack(launch.record)
        for name, source in launch.staged.inputs.items():
            copy.link(launch.place(name), source)
        for source, target, _ in map(Mount.of, launch.record.spec.mounts.items()):
            name = os.path.basename(source.rstrip("/")) if target == source else target
            copy.link(launch.place(name), source)
        super().enter()
