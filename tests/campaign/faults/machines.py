"""Takes away the campaign's own pods and rented machines."""

from clouds import docker
from support import wait_for

from farside.backends.kubernetes.api import Refused

NOTICE = 10  # Seconds from a notice of preemption to the machine's end.


def _running_pods(kube):
    return [pod for pod in kube.get("pods") if pod["status"]["phase"] == "Running"]


def pods_but_helpers(kube):
    """The names of the pods that have not ended, less those that only read a volume."""
    return [name for name in kube.running() if not name.startswith("farside-claim-")]


def mounts_of_pods(kube):
    return [f"/pods/{pod['metadata']['uid']}/etc-hosts " for pod in _running_pods(kube)]


def evict(chance, kube):
    """Evict a pod that runs jobs, as a drain of its node would."""
    names = [
        pod["metadata"]["name"]
        for pod in _running_pods(kube)
        if "farside/job" in pod["metadata"]["labels"] and "deletionTimestamp" not in pod["metadata"]
    ]
    if not names:
        return False
    name = chance.choice(names)
    try:
        kube.evict_pod(name)
    except Refused:  # It has just gone.
        return False
    return name


def _booted(cloud):
    return [machine for machine in cloud.machines if machine.address and not machine.ended]


def mounts_of_machines(cloud):
    ids = (docker("inspect", "-f{{.Id}}", machine.container) for machine in _booted(cloud))
    return [f"/containers/{container.strip()}/hostname " for container in ids]


def preempt(chance, cloud, with_notice):
    """Take back a spot machine, and return once it has ended."""
    machines = _booted(cloud)
    if not machines:
        return False
    machine = chance.choice(machines)
    if with_notice:
        cloud.preempt(machine.name, after=NOTICE)
    else:
        cloud.preempt_without_notice(machine.name)
    wait_for(lambda: machine.ended)
    return machine.name
