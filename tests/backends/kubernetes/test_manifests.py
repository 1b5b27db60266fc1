"""What is worked out for Kubernetes with no cluster at hand."""

import fnmatch
import io
import json
import re
import zipfile
import zlib
from fractions import Fraction

import pytest
from support import shared_data, write

import farside
from farside.backends.kubernetes import diagnosis, manifest
from farside.backends.kubernetes.inventory import (
    GKE_LABEL,
    KARPENTER_LABELS,
    NVIDIA_LABEL,
    ClusterNode,
)
from farside.backends.kubernetes.log_reader import whole_second
from farside.backends.kubernetes.node_selection import node_requirements
from farside.backends.kubernetes.pod_secrets import shared_secrets
from farside.backends.kubernetes.pod_template import pod_template
from farside.backends.kubernetes.quantities import parse_quantity, spell_cpus, spell_size
from farside.model.presence import Waiting
from farside.model.spec import parse_options, spec_of


def spec(**options):
    return spec_of(parse_options({"cpus": 1, "memory": 1, **options}))


def node(cards, labels, resource="nvidia.com/gpu"):
    allocatable = {"cpu": 8, "memory": 2**35, resource: cards}
    return ClusterNode(name="n", labels=labels, allocatable=allocatable)


def test_quantities_are_read_as_kubernetes_reads_them():
    rows = [
        line.split("\t") for line in (shared_data() / "k8s_quantities.tsv").read_text().splitlines()
    ]
    assert len(rows) > 100
    for text, valid, value, *_ in rows[1:]:
        if valid == "true":
            assert parse_quantity(json.loads(text)) == Fraction(value), text
        else:
            with pytest.raises(ValueError, match="not a Kubernetes quantity"):
                parse_quantity(json.loads(text))


def test_amounts_are_never_rounded_down():
    assert [spell_size(n) for n in (2**32, 3 * 2**29, 2**20 + 1)] == ["4Gi", "1536Mi", "2Mi"]
    assert [spell_cpus(n) for n in (3, 0.1, 1.1, 0.0005)] == ["3", "100m", "1100m", "1m"]


NODES = [
    node(8, {NVIDIA_LABEL: "NVIDIA-A100-SXM4-80GB", "nvidia.com/gpu.memory": "81920"}),
    node(4, {GKE_LABEL: "nvidia-tesla-a100"}),
    node(1, {KARPENTER_LABELS[0]: "a10g", "karpenter.k8s.aws/instance-gpu-memory": "22888"}),
    node(2, {}, "amd.com/gpu"),
]


def on_fixed_cluster(**options):
    """What a job requires of a cluster that will always have just `NODES`."""
    return node_requirements(spec(**options), NODES, {}, is_fixed=True)


def on_unseen_cluster(**options):
    """What a job requires of a cluster whose nodes cannot be listed."""
    return node_requirements(spec(**options), [], {}, is_fixed=False)


@pytest.mark.parametrize(
    ("options", "devices", "model_labels"),
    [
        ({"gpus": 2}, {"nvidia.com/gpu": 2}, {}),
        ({"gpus": "amd:2"}, {"amd.com/gpu": 2}, {}),
        (
            {"gpus": "a100"},
            {"nvidia.com/gpu": 1},
            {NVIDIA_LABEL: ["NVIDIA-A100-SXM4-80GB"], GKE_LABEL: ["nvidia-tesla-a100"]},
        ),
        (
            {"gpus": "A100:all"},
            {"nvidia.com/gpu": 8},
            {NVIDIA_LABEL: ["NVIDIA-A100-SXM4-80GB"], GKE_LABEL: ["nvidia-tesla-a100"]},
        ),
        ({"gpu_memory": "48G"}, {"nvidia.com/gpu": 1}, {NVIDIA_LABEL: ["NVIDIA-A100-SXM4-80GB"]}),
        (
            {"gpus": ["T4", "A10G"], "gpu_memory": "24G"},
            {"nvidia.com/gpu": 1},
            {KARPENTER_LABELS[0]: ["a10g"]},
        ),
    ],
)
def test_a_model_is_chosen_by_the_labels_that_nodes_have(options, devices, model_labels):
    requirements = on_fixed_cluster(**options)
    assert (requirements.devices, requirements.model_labels) == (devices, model_labels)


def test_a_cluster_that_grows_is_asked_for_every_known_label():
    assert node_requirements(spec(gpus="L4"), NODES, {}, is_fixed=False).model_labels == {
        NVIDIA_LABEL: ["NVIDIA-L4"],
        GKE_LABEL: ["nvidia-l4"],
        **{key: ["l4"] for key in KARPENTER_LABELS},
    }


def test_karpenter_is_not_asked_for_a_name_that_a_smaller_card_shares():
    assert KARPENTER_LABELS[0] not in on_unseen_cluster(gpus="A100", gpu_memory="80G").model_labels


def test_a_fixed_cluster_refuses_a_model_that_it_lacks():
    with pytest.raises(farside.Unsatisfiable, match="1 A10 GPU, but the cluster's nodes have"):
        on_fixed_cluster(gpus="A10")


def pod_for(settings=None, **options):
    return pod_template(spec(**options), settings or {}, on_unseen_cluster(**options), "kit")


def test_a_pod_looks_for_the_runtime_bundle_under_the_names_that_it_is_sent_by():
    boot_program = manifest.main_container(pod_for())["command"][2]
    pattern = re.search(r'glob\(".*/(.*?)"\)', boot_program)[1]
    secrets = shared_secrets("job", b"code").values()
    files = {name: data for secret in secrets for name, data in secret.items()}
    found = b"".join(files[name] for name in sorted(fnmatch.filter(files, pattern)))
    assert "farside/__init__.py" in zipfile.ZipFile(io.BytesIO(zlib.decompress(found))).namelist()


def test_tpus_are_selected_by_their_generation_and_topology():
    pod = pod_for(tpus="v5e:4")["spec"]
    assert pod["containers"][0]["resources"]["limits"]["google.com/tpu"] == "4"
    assert list(pod["nodeSelector"].values()) == ["tpu-v5-lite-podslice", "2x2"]
    assert pod["tolerations"] == [{"key": "google.com/tpu", "operator": "Exists"}]


def test_legacy_tpus_have_a_resource_and_an_annotation_of_their_own():
    pod = pod_for(tpus="v2:8")
    assert pod["spec"]["containers"][0]["resources"]["limits"]["cloud-tpus.google.com/v2"] == "8"
    assert "tf-version.cloud-tpus.google.com" in pod["metadata"]["annotations"]


def test_more_tpus_than_one_node_has_are_refused():
    complaint = "one node has 1 or 4 or 8 chips of v5e, not 16"
    with pytest.raises(farside.Unsatisfiable, match=complaint):
        pod_for(tpus="v5e:4x4")


def test_defaults_follow_the_gpus():
    assert on_unseen_cluster(cpus=None, memory=None).options == {"cpus": 1, "memory": 2**32}
    assert on_unseen_cluster(cpus=None, memory=None, gpus=2).options == {"cpus": 8, "memory": 2**35}


@pytest.mark.parametrize(
    ("gpus", "settings", "seconds"),
    [
        (None, {}, 30),
        (1, {}, 140),
        (1, {"grace": 5}, 25),
        (1, {"node_selector": {"cloud.google.com/gke-spot": "true"}}, 35),
    ],
)
def test_a_pod_with_gpus_has_time_to_save_a_checkpoint(gpus, settings, seconds):
    template = pod_template(spec(gpus=gpus), settings, on_unseen_cluster(gpus=gpus), "bundle")
    assert template["spec"]["terminationGracePeriodSeconds"] == seconds


def test_defaults_stay_within_the_largest_node():
    options = on_fixed_cluster(cpus=None, memory=None, gpus=8).options
    assert options["cpus"] == 7
    assert options["memory"] < 2**35


def test_a_patch_merges_by_name_and_none_removes():
    patch = {
        "containers": [{"name": "job", "env": [{"name": "A", "value": "1"}]}, {"name": "side"}],
        "tolerations": [{"key": "spot"}],
        "securityContext": {"runAsUser": None},
    }
    pod = pod_for({"pod": patch}, gpus=1, env={"NVIDIA_X": "$(A)"})["spec"]
    assert pod["containers"][0]["env"] == [
        {"name": "NVIDIA_X", "value": "$$(A)"},
        {"name": "A", "value": "1"},
    ]
    assert [each["name"] for each in pod["containers"]] == ["job", "side", "rescue"]
    assert [each["key"] for each in pod["tolerations"]] == ["nvidia.com/gpu", "spot"]
    assert "runAsUser" not in pod["securityContext"]


@pytest.mark.parametrize(
    ("reason", "message", "waits"),
    [
        ("TriggeredScaleUp", "pod triggered scale-up: [{gpus 0->1 (max: 4)}]", True),
        ("Nominated", "Pod should schedule on: nodeclaim/gpu-1", True),
        ("NotTriggerScaleUp", "pod didn't trigger scale-up: 1 max node group size reached", True),
        ("NotTriggerScaleUp", "pod didn't trigger scale-up: 1 Insufficient cpu", False),
    ],
)
def test_an_autoscaler_decides_whether_a_pod_is_hopeless(reason, message, waits):
    of_scheduler = (
        "0/3 nodes are available: 3 Insufficient cpu. preemption: "
        "0/3 nodes are available: 3 Preemption is not helpful for scheduling."
    )
    unscheduled = {"type": "PodScheduled", "status": "False", "message": of_scheduler}
    pod = {"status": {"conditions": [unscheduled]}}
    events = [{"reason": reason, "message": message}]
    found = diagnosis.of_pending_pod(
        pod, events, age=600, wanted=spec().resources, autoscaling=None
    )
    assert isinstance(found, Waiting) == waits


@pytest.mark.parametrize(
    ("claim", "age", "waits"),
    [("farside-1a", 5, True), ("farside-1a", 600, False), ("sets", 5, False)],
)
def test_a_claim_that_the_scheduler_does_not_find(claim, age, waits):
    message = f'0/1 nodes are available: persistentvolumeclaim "{claim}" not found.'
    unscheduled = {"type": "PodScheduled", "status": "False", "message": message}
    pod = {"status": {"conditions": [unscheduled]}}
    found = diagnosis.of_pending_pod(pod, [], age=age, wanted=spec().resources, autoscaling=None)
    assert isinstance(found, Waiting) == waits


FORBIDDEN = 'Error creating: pods "farside-a-x" is forbidden: '
DEVICES = ",".join(f"requests.example.org/device-{n}=1" for n in range(9))
QUOTA_IS_FULL = f"exceeded quota: q, requested: {DEVICES}, used: {DEVICES}, limited: {DEVICES}"


@pytest.mark.parametrize(
    ("message", "waits"),
    [
        (f"{FORBIDDEN}{QUOTA_IS_FULL}", True),
        (f"(combined from similar events): {FORBIDDEN}{QUOTA_IS_FULL}", True),
        (f"{FORBIDDEN}exceeded quota: q, requested: cpu=2, used: cpu=0, limited: cpu=1", False),
        ('Error creating: Post "https://server/pods": connection refused', True),
        (f"{FORBIDDEN}not yet ready to handle request", True),
        (f"{FORBIDDEN}no PriorityClass with name low was found", False),
        ('Error creating: admission webhook "policy" denied the request: no team label', False),
    ],
    ids=["full quota", "combined", "small quota", "down", "starting", "no class", "webhook"],
)
def test_only_a_refusal_that_will_last_ends_a_job_that_has_no_pod(message, waits):
    events = [{"reason": "FailedCreate", "message": message}]
    assert isinstance(diagnosis.of_job_without_pod({"spec": {}}, events), Waiting) == waits


def test_the_oldest_cluster_that_has_a_field_is_accepted():
    manifest.check_version(spec(), "v1.26.0")
    manifest.check_version(spec(retries=1, nodes=2), "v1.29.1-gke.100")


@pytest.mark.parametrize(
    ("options", "version", "complaint"),
    [
        ({}, "v1.25.9", "A job needs Kubernetes 1.26"),
        ({"retries": 1}, "v1.28.3-eks-1", "`retries` needs Kubernetes 1.29"),
        ({"nodes": 2}, "v1.28.3+k3s1", "`nodes` needs Kubernetes 1.29"),
    ],
)
def test_a_cluster_that_would_drop_a_field_is_refused(options, version, complaint):
    with pytest.raises(farside.Unsatisfiable, match=complaint):
        manifest.check_version(spec(**options), version)


def test_a_log_is_taken_up_again_in_its_nodes_time_zone():
    assert whole_second(b"2026-01-02T20:00:01.123456789+08:00") == "2026-01-02T20:00:01+08:00"
    assert whole_second(b"2026-01-02T12:00:01.000000000Z") == "2026-01-02T12:00:01Z"


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("store = 'ftp://x'", "line 3: store: 'ftp://x' is not a store"),
        ("servce_account = 'x'", "Did you mean 'service_account'"),
        (f"queue = '{'q' * 64}'", "63 characters"),
        ("env_from = ['keys']", "must name secret://NAME"),
        ("connections = {data = {secret = 'x'}}", "each with a `url`"),
    ],
)
def test_a_wrong_setting_is_named_with_its_line(home, line, complaint):
    write(home / "config.toml", f"[targets.lab]\nurl = 'k8s'\n{line}\n")
    with pytest.raises(farside.SpecError, match=complaint):
        farside.command(["true"], on="lab").plan()


def test_with_no_kubeconfig_the_error_says_where_one_goes(home, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(home / "none"))
    monkeypatch.setattr("farside.backends.kubernetes.login.SERVICE_ACCOUNT_FOLDER", str(home))
    with pytest.raises(farside.TargetError, match=f"no kubeconfig at {home}/none"):
        farside.command(["true"], on="k8s").plan()


def test_several_nodes_need_room_for_all_their_pods():
    assert on_fixed_cluster(nodes=3, gpus=4).gpus == ("nvidia", 4)
    with pytest.raises(farside.Unsatisfiable, match="4 nodes, but the cluster has room for 3"):
        on_fixed_cluster(nodes=4, gpus=4)


def test_a_node_that_cannot_be_seen_is_taken_to_have_at_most_eight_gpus():
    with pytest.raises(farside.Unsatisfiable, match="at most 8"):
        on_unseen_cluster(total_gpus=16, gpus=16)
