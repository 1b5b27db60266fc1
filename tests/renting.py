"""An account with a cloud's double, a bucket of the testbed's, and a small catalog."""

import contextlib

from cloud_ec2 import Ec2Cloud
from cloud_gce import GceCloud
from support import add_target, kill_watcher, write

CATALOG = {
    "ec2": """\
        instance_type,region,vcpus,memory_gib,arch,gpu_vendor,gpu_name,gpu_count,gpu_memory_mib,\
other_accelerator,burstable,ondemand_usd_h,spot_usd_h_est
        m5.large,us-east-1,2,8,x86_64,,,0,,,0,0.1,0.04
        m5.xlarge,us-east-1,4,16,x86_64,,,0,,,0,0.19,0.07
        g6.xlarge,us-east-1,4,16,x86_64,NVIDIA,L4,1,22888,,0,0.8,0.3
        m5.large,us-west-2,2,8,x86_64,,,0,,,0,0.11,0.05
        """,
    "gce_machine_types": """\
        machine_type,region,vcpus,memory_gib,arch,shared_core,gpu_type,gpu_count,gpu_memory_gib,\
ondemand_usd_h,spot_usd_h,zones
        n2-standard-2,us-central1,2,8,x86_64,0,,0,,0.12,0.03,us-central1-a us-central1-b
        n2-standard-4,us-central1,4,16,x86_64,0,,0,,0.2,0.05,us-central1-a us-central1-b
        g2-standard-4,us-central1,4,16,x86_64,0,nvidia-l4,1,24,0.7,0.35,us-central1-a
        n2-standard-2,us-west1,2,8,x86_64,0,,0,,0.13,0.04,us-west1-a
        """,
    "gce_unit_prices": "family,region\n",
    "gce_n1_gpus": "gpu_type,region\n",
}


# The store is the testbed's S3, for which only a machine of EC2's has a role.
S3_KEYS = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing"}


class Account(contextlib.ExitStack):
    """A running double, and targets for it. The first has the cloud's own name."""

    def __init__(self, kind, home, bucket, ip, monkeypatch, boot=True):
        super().__init__()
        self.kind = kind
        self.home = home
        self.bucket = bucket
        if kind == "ec2":
            double = Ec2Cloud(ip, boot=boot)
        else:
            double = GceCloud(ip, boot=boot, variables=S3_KEYS)
        self.cloud = self.enter_context(double)
        for name, value in self.cloud.environment.items():
            monkeypatch.setenv(name, value)
        for name, rows in CATALOG.items():
            write(home.parent / f"catalog/{name}.csv", rows)
        self.callback(forget_remote_jobs, home)
        self.target(kind)

    def target(self, name, **settings):
        """Add a target, which gives every job a `timeout`. Returns its name."""
        usual = {
            "url": self.cloud.url,
            "store": self.bucket,
            "catalog": str(self.home.parent / "catalog"),
            "grace": 2,
            "defaults": {"timeout": "5m"},
        }
        return add_target(self.home, name, **{**usual, **self.cloud.settings, **settings})


def forget_remote_jobs(home):
    """Leave nothing that would ask after a job once its cloud's double has gone."""
    kill_watcher(home)
    for mark in home.glob("away/*"):
        mark.unlink()
