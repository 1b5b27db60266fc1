"""The site of a sweep's driver that runs on a shared server."""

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


def _this_server(target: Target, login_environment: Mapping[str, str]) -> Target:
    """An SSH target as the server itself reaches it: directly, with no connection."""

    class ThisServerBackend(ServerBackend):
        def _environment(self) -> Mapping[str, str]:
            return login_environment  # Unlike in the driver's own, no GPU is hidden in it.

    class ThisServerTarget(Target):
        def backend(self, home: Home) -> Backend[Any]:
            server_settings = {
                name: value
                for name, value in self.settings.items()
                if name in ServerBackend.SETTINGS
            }
            return ThisServerBackend(home, self.url, server_settings)

    return ThisServerTarget(name=target.name, url="docker", settings=target.settings)


class ServerDriverSite(RemoteDriverSite):
    """The site of a driver on a shared server.

    Its trials join the server's own queue, and not one that would end with the driver.
    """

    def __init__(self, target: Target) -> None:
        del os.environ["FARSIDE_SCOPE"]  # With it, a job's own jobs get a queue of their own.
        super().__init__(target)
        self._queue_entry = QueueEntry.read(self.home.queue_entry(self.id))
        self._login_environment = self._queue_entry.submit_context.environment
        self.target = _this_server(target, self._login_environment)

    @staticmethod
    def required_options(trial_placement: Placement, user_options: Options) -> dict[str, Any]:
        if trial_placement.spec.node_count > 1 or trial_placement.spec.total_gpus:
            raise SpecError(
                "driver: on a server it cannot give trials several; let it run on local."
            )
        return {}

    def place(self, options: Options) -> Placement:
        """Place a trial, with the environment that the driver was submitted with."""
        placement = super().place(options)
        placement.environment = dict(self._login_environment)
        return placement

    def setup_resources(self) -> SetupResources:
        staging = self._queue_entry.staging
        assert staging is not None
        return SetupResources(
            runtime_bundle=staging.runtime_bundle,
            indexes=staging.indexes,
            uv=staging.uv,
            sent=staging.sent,
        )
