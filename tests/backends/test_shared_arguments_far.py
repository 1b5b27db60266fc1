"""A large value that many jobs have crosses to their target once."""

import os

import pytest
from support import stored_bytes
from targets import set_up

import farside
from farside.backends.kubernetes import pod_secrets
from farside.backends.rpc import upload

MIB = 2**20


def ends_of(data):
    """A function that holds some bytes, and travels by value."""
    return lambda argument, n: (data[n], argument[-n])


@pytest.fixture
def sent(monkeypatch):
    """The sizes of the pieces of files that RPC servers are sent."""
    sizes = []
    cut = upload._parts

    def counted(*arguments):
        for part in cut(*arguments):
            sizes.append(len(part.data))
            yield part

    monkeypatch.setattr(upload, "_parts", counted)
    return sizes


def in_bucket(bucket):
    import boto3

    s3 = boto3.resource("s3", endpoint_url=os.environ["TESTBED_S3"])
    return sum(each.size for each in s3.Bucket(bucket.removeprefix("s3://")).objects.all())


def run_some(on, data, count=2, **options):
    """Give some bytes to jobs, both in their function and as an argument."""
    task = farside.task(ends_of(data), on=on, packages=[], **options)
    numbers = range(1, count + 1)
    group = task.map([data] * count, numbers)
    assert list(group) == [(data[n], data[-n]) for n in numbers]
    return group


def test_it_crosses_to_a_server_once_until_its_last_job_is_removed(servers, user, sent):
    on = servers.target("far", "ssh://host-a")
    data = os.urandom(8 * MIB)
    first, *others = run_some(on, data, count=4).jobs
    user.farside("rm", first.id)
    user.farside("gc", "--yes", on)
    others += run_some(on, data).jobs
    others.append(others[0].rerun())
    assert others[-1].result() == (data[2], data[-2])
    assert 8 * MIB < sum(sent) < 9 * MIB
    assert 8 * MIB < stored_bytes(servers.far_home() / "jobs") < 9 * MIB

    user.farside("rm", *(job.id for job in others))
    assert stored_bytes(servers.far_home() / "segments") == 0
    run_some(on, data, count=1)
    assert 16 * MIB < sum(sent) < 18 * MIB

    for segment in servers.far_home().glob("segments/*/*"):
        os.truncate(segment, MIB)
    run_some(on, data, count=1)
    assert 24 * MIB < sum(sent) < 27 * MIB


@pytest.mark.parametrize(
    "kind", ["docker", pytest.param("slurm", marks=pytest.mark.xdist_group("cluster"))]
)
def test_it_is_stored_once_for_containers_and_allocations(request, home, kind):
    run_some(set_up(request, kind), os.urandom(8 * MIB))
    assert len({path.stat().st_ino for path in home.glob("jobs/*/segment-*")}) == 1
    if kind == "slurm":
        assert 8 * MIB < stored_bytes(home / "slurm" / "jobs") < 9 * MIB


def test_the_pods_of_a_map_have_it_in_the_secrets_that_they_share(kube, monkeypatch):
    created = []
    create = pod_secrets.create

    def counted(api, secrets, owners):
        for files in secrets.values():
            created.extend(len(data) for name, data in files.items() if not name.startswith("kit"))
        create(api, secrets, owners)

    monkeypatch.setattr(pod_secrets, "create", counted)
    run_some("k8s", os.urandom(MIB), count=3)  # They are handed over in two batches.
    assert 2 * MIB < sum(created) < 2.5 * MIB


def test_it_is_in_a_clusters_bucket_once(kube, bucket):
    on = kube.target("kept", store=f"{bucket}/farside")
    data = os.urandom(2 * MIB)
    run_some(on, data, count=1)
    run_some(on, data, count=1)
    assert 2 * MIB < in_bucket(bucket) < 3 * MIB


def test_it_is_in_a_clouds_bucket_once(rent, bucket):
    rent("ec2")
    data = os.urandom(8 * MIB)
    run_some("ec2", data, keep_warm=60)
    before = in_bucket(bucket)
    run_some("ec2", data, count=1)
    assert in_bucket(bucket) - before < MIB and before < 16 * MIB


def test_a_driver_on_a_server_gives_it_to_its_trials(servers, index):
    on = servers.target("far", "ssh://host-a")
    data = os.urandom(8 * MIB)
    sweep = farside.sweep(lambda n: data[n], {"n": [1, 2]}, minimize="byte", on=on, driver="target")
    sweep.wait()
    assert sweep.best.job.rerun().result() == min(data[1:3])
    assert 8 * MIB < stored_bytes(servers.far_home() / "jobs") < 12 * MIB


@pytest.mark.parametrize(
    "kind", ["ssh", pytest.param("slurm", marks=pytest.mark.xdist_group("cluster"))]
)
def test_every_node_of_a_job_has_it(request, kind):
    if kind == "ssh":
        servers = request.getfixturevalue("servers")
        place = {"on": servers.target("two", "ssh", hosts=["host-a", "host-b"])}
    else:
        place = {"on": set_up(request, kind), "slurm": {"partition": "pair"}}
    run_some(data=os.urandom(MIB), count=1, nodes=2, **place)
