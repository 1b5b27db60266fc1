"""A Slurm cluster, from one of its own machines or through SSH to a login node."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from farside.backends.api import Offer
from farside.backends.rpc.client import Shell
from farside.backends.rpc.proxy import RemoteBackend
from farside.backends.rpc.transports import Here, Ssh
from farside.backends.settings import parse_settings
from farside.backends.slurm.node.login_backend import Cluster
from farside.backends.slurm.node.sbatch_script import sbatch_options
from farside.backends.ssh.backend import FAR_HOME, WAY_THERE, job_url, split_url
from farside.model.spec import JobSpec
from farside.state.home import Home


class SlurmBackend(RemoteBackend):
    def __init__(self, home: Home, url: str, settings: Mapping[str, object]) -> None:
        host, partition, settings = split_url(url, settings)
        known = {**Cluster.SETTINGS, **WAY_THERE}
        found = parse_settings(
            "A slurm target", known, {n: settings[n] for n in known.keys() & settings}
        )
        sbatch = sbatch_options({name: settings[name] for name in settings.keys() - known.keys()})
        far = {name: settings[name] for name in settings.keys() & Cluster.SETTINGS.keys()}
        far["sbatch"] = {**sbatch, **({"partition": partition} if partition else {})}
        shell: Shell = Here(home.path)
        if host:
            shell = Ssh(host, found.get("ssh_config"), found.get("python"))
        else:
            far["own_python"] = sys.executable
        far_home = found.get("home", f"{FAR_HOME if host else home.path}/slurm")
        super().__init__(home, shell, far_home, f"{Cluster.__module__}:Cluster", far)
        self._url = job_url("slurm", host, found)

    def offers(self, spec: JobSpec) -> list[Offer]:
        return [offer._replace(url=self._url) for offer in super().offers(spec)]
