"""A driver on a shared server."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from farside.backends.api import Backend, SetupResources
from farside.backends.host.shared_server import ServerBackend
from farside.client.placement import Placement
from farside.client.targets import Target
from farside.model.errors import SpecError
from farside.model.spec import Options
from farside.node.agent.queue_entry import QueueEntry
from farside.state.home import Home
from farside.tuning.driver_site import RemoteDriverSite


class ServerDriverSite(RemoteDriverSite):
    """Its trials join the server's own queue, and not one that would end with the driver."""

    def __init__(self, target: Target) -> None:
        del os.environ["FARSIDE_SCOPE"]
        super().__init__(target)
        self._queue_entry = QueueEntry.read(self.home.queue_entry(self.id))
        environment = self._queue_entry.submit_context.environment

        class ThisServer(ServerBackend):
            def _environment(self) -> Mapping[str, str]:
                return environment  # The login's, in which no GPU is hidden.

        class Here(Target):
            def backend(self, home: Home) -> Backend[Any]:
                own = {
                    n: value for n, value in self.settings.items() if n in ServerBackend.SETTINGS
                }
                return ThisServer(home, self.url, own)

        self.target = Here(target.name, "docker", settings=target.settings)

    @staticmethod
    def required_options(at: Placement, asked: Options) -> dict[str, Any]:
        if at.spec.node_count > 1 or at.spec.total_gpus:
            raise SpecError(
                "driver: on a server it cannot give trials several; let it run on local."
            )
        return {}

    def place(self, options: Options) -> Placement:
        at = super().place(options)
        at.environment = dict(self._queue_entry.submit_context.environment)
        return at

    def setup_resources(self) -> SetupResources:
        staging = self._queue_entry.staging
        assert staging is not None
        return SetupResources(staging.runtime_bundle, staging.indexes, staging.uv, staging.sent)
