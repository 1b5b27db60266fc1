"""The scenarios: each is a target with its workloads, and a part of all the faults.

tests/end_to_end/test_faults.py sets up each one's target.
"""

from dataclasses import dataclass

PLAIN = ("function", "command", "map", "after")
COMPOSED = ("pipeline", "cached", "grid", "search", "shared_argument")
WARM = ("warm_function", "numpy_script")
SHORT = 100  # A campaign with fewer faults leaves out the variants.


@dataclass(frozen=True)
class Scenario:
    share: int  # Of 100 faults.
    workloads: tuple[str, ...]
    uses: tuple[str, ...] = ()  # The parts of the testbed that it needs.
    disturbs: tuple[str, ...] = ()  # Those that its faults strike, or that it fills.
    is_variant: bool = False
    saves_files: bool = False  # Jobs' files are copied off a machine whose disk does not last.
    keeps_jobs: bool = True  # Another computer can still find a job that has ended.
    retries: tuple[int, ...] = (0, 1, 2)

    def conflicts_with(self, other):
        return bool({*self.disturbs} & {*other.uses} or {*other.disturbs} & {*self.uses})


_SSH = {"uses": ("sshd", "dockerd"), "disturbs": ("sshd",)}
_SLURM = {"uses": ("slurm",), "disturbs": ("slurm",)}
_CLOUD = {"uses": ("s3", "dockerd"), "disturbs": ("s3",), "saves_files": True}
_K8S = {"disturbs": ("k8s",), "saves_files": True}

# Of two that conflict, the earlier runs first. The servers do not come back after dockerd.
SCENARIOS = {
    "k8s-volume": Scenario(4, (*PLAIN, *COMPOSED), ("k8s", "dockerd"), **_K8S, keeps_jobs=False),
    "ec2": Scenario(3, (*PLAIN, *COMPOSED), **_CLOUD),
    "slurm": Scenario(8, (*PLAIN, *COMPOSED, "nodes"), **_SLURM),
    "ssh": Scenario(15, (*PLAIN, *COMPOSED), **_SSH),
    "local": Scenario(36, (*PLAIN, *COMPOSED, *WARM, "nodes")),
    "k8s-warm": Scenario(
        3, PLAIN, ("k8s", "dockerd"), **_K8S, is_variant=True, keeps_jobs=False, retries=(0,)
    ),
    "gce": Scenario(3, (*PLAIN, *COMPOSED), **_CLOUD),
    "slurm-warm": Scenario(6, (*PLAIN, *COMPOSED), **_SLURM, is_variant=True),
    "ssh-nodes": Scenario(5, ("nodes", "function", "pipeline"), **_SSH, is_variant=True),
    "k8s-store": Scenario(
        4, (*PLAIN, *COMPOSED, "nodes"), ("k8s", "s3", "dockerd"), **_K8S, is_variant=True
    ),
    "podman": Scenario(7, (*PLAIN, *COMPOSED, "nodes"), uses=("dockerd",)),  # For its registry.
    "docker": Scenario(6, (*PLAIN, *COMPOSED, "nodes"), uses=("dockerd",), disturbs=("dockerd",)),
}


def deal(total, weights):
    """Divide a whole number by some weights, so that the parts add up to it."""
    parts = []
    so_far = 0
    for weight in weights:
        so_far += weight
        parts.append(round(total * so_far / sum(weights)) - sum(parts))
    return parts


def faults_by_scenario(total):
    """How many of a campaign's faults each scenario has."""
    shares = {
        name: 0 if scenario.is_variant and total < SHORT else scenario.share
        for name, scenario in SCENARIOS.items()
    }
    return dict(zip(shares, deal(total, shares.values())))
