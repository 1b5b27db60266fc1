"""The pods that farside makes for each managed platform, held to that platform's rules."""

import copy

import pytest
from clusters import (
    ACCELERATOR,
    CLUSTERS,
    COMPUTE_CLASS,
    GIB,
    GPU,
    SAFE_TO_EVICT,
    SPOT,
    StandIn,
    label_keys,
    requested,
)

import farside
from farside.backends.kubernetes import diagnosis, volumes
from farside.backends.kubernetes.helper_pod import helper_job
from farside.backends.kubernetes.offers import helper_for_target, make_offer
from farside.backends.kubernetes.platforms import platform_of
from farside.model.presence import Waiting
from farside.model.spec import parse_options, spec_of

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def offer_of(api, settings=None, **options):
    api = StandIn(api) if isinstance(api, str) else api
    return make_offer(api, spec_of(parse_options(options)), settings or {})


def pod_of(api, settings=None, **options):
    return offer_of(api, settings, **options).detail.template["spec"]


def claim(mode, phase="Bound"):
    return {
        "metadata": {"name": "work", "uid": "1"},
        "spec": {"accessModes": [mode]},
        "status": {"phase": phase},
    }


def with_claim(mode, phase="Bound", cluster="plain"):
    return StandIn(cluster, persistentvolumeclaims=[claim(mode, phase)])


def helper_of(template, *, is_volume=False):
    job = helper_job(template, "python", "work", "key", is_volume=is_volume, is_for_one_node=True)
    return job["spec"]["template"]


def all_templates(api, **options):
    """Every kind of pod that a job may have: with a volume, and with a claim as its store."""
    with_volume = offer_of(api, **options).detail
    job = {"spec": {"template": copy.deepcopy(with_volume.template)}}
    volumes.attach(job, "farside-1", {})
    settings = {"store": "pvc://work", "fs_group": True}
    with_store = offer_of(api, settings, **options).detail
    return [
        job["spec"]["template"],
        helper_of(with_volume.helper, is_volume=True),
        with_store.template,
        helper_of(with_store.helper),
        helper_of(with_store.binding_helper),
        helper_of(helper_for_target(api, settings)),
    ]


JOBS = [{}, {"gpus": 1}, {"gpus": "T4:2"}, {"disk": "10G", "inputs": {"d": "https://d.example/d"}}]


@pytest.mark.parametrize("lists_nodes", [False, True])
@pytest.mark.parametrize("name", CLUSTERS)
def test_every_pod_passes_its_platforms_rules(name, lists_nodes):
    unbound = [claim("ReadWriteOnce", "Pending")]
    api = StandIn(name, lists_nodes=lists_nodes, persistentvolumeclaims=unbound)
    for options in JOBS:
        for template in all_templates(api, **options):
            assert list(api.cluster.rules(template)) == [], options


@pytest.mark.parametrize("name", ["GKE Autopilot", "OpenShift"])
def test_a_pod_for_a_plain_cluster_would_be_refused(name):
    template = offer_of("plain", gpus="A100").detail.template
    assert len(list(CLUSTERS[name].rules(template))) > 0


@pytest.mark.parametrize("name", ["GKE Standard", "GKE Autopilot", "OpenShift"])
def test_a_platform_is_recognised_with_one_namespaces_rights(name):
    assert platform_of(StandIn(name)).name == name


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("GKE Standard", [ACCELERATOR]),
        ("GKE Autopilot", [ACCELERATOR]),
        ("EKS with Karpenter", ["karpenter.k8s.aws/instance-gpu-name", "nvidia.com/gpu.product"]),
        ("EKS Auto Mode", ["eks.amazonaws.com/instance-gpu-name", "nvidia.com/gpu.product"]),
        ("AKS", ["karpenter.azure.com/sku-gpu-name", "nvidia.com/gpu.product"]),
    ],
)
def test_a_card_with_no_node_yet_is_named_as_the_platform_knows_it(name, keys):
    assert label_keys(pod_of(StandIn(name, lists_nodes=True), gpus="A100")) == keys


def test_a_cards_memory_is_read_from_the_labels_of_auto_mode():
    api = StandIn("EKS Auto Mode", lists_nodes=True)
    requirements = offer_of(api, gpu_memory="24G").detail.requirements
    assert requirements.model_labels == {"eks.amazonaws.com/instance-gpu-name": ["a10g"]}


@pytest.mark.parametrize(
    ("options", "card"),
    [
        ({"gpus": 1}, "nvidia-tesla-t4"),
        ({"gpus": 8}, "nvidia-l4"),
        ({"gpu_memory": "48G"}, "nvidia-a100-80gb"),
        ({"gpus": ["A10G", "H100"]}, "nvidia-h100-80gb"),
    ],
)
def test_autopilot_is_asked_for_the_cheapest_card_that_will_do(options, card):
    assert pod_of("GKE Autopilot", **options)["nodeSelector"] == {ACCELERATOR: card}


def test_the_user_is_told_which_card_a_plain_count_gets_on_autopilot():
    [note] = offer_of("GKE Autopilot", gpus=1).notes
    assert "nvidia-tesla-t4" in note


@pytest.mark.parametrize("selector", [{ACCELERATOR: "nvidia-l4"}, {COMPUTE_CLASS: "ours"}])
def test_a_selector_that_picks_the_card_is_left_to_do_so(selector):
    assert pod_of("GKE Autopilot", {"node_selector": selector}, gpus=1)["nodeSelector"] == selector


@pytest.mark.parametrize(
    ("settings", "options", "complaint"),
    [
        ({}, {"gpus": 3}, r"GKE Autopilot has nvidia-tesla-t4 \(1, 2, 4\)"),
        ({"node_selector": {ACCELERATOR: "nvidia-l4"}}, {"gpus": "A100"}, "names nvidia-l4"),
        ({}, {"disk": "11G"}, "without GPUs at most 10 GiB"),
    ],
)
def test_what_autopilot_cannot_give_is_refused_at_submit(settings, options, complaint):
    with pytest.raises(farside.Unsatisfiable, match=complaint):
        offer_of("GKE Autopilot", settings, **options)


@pytest.mark.parametrize(
    ("options", "gibibytes"), [({}, 10), ({"gpus": 1}, 100), ({"gpus": 1, "disk": "500G"}, 500)]
)
def test_a_pod_on_autopilot_has_room_for_an_environment(options, gibibytes):
    assert requested(pod_of("GKE Autopilot", **options), "ephemeral-storage") == gibibytes * GIB


@pytest.mark.parametrize(("selector", "grace"), [({}, 580), ({SPOT: "true"}, 5)])
def test_a_jobs_grace_leaves_time_to_save_within_autopilots(selector, grace):
    offer = offer_of("GKE Autopilot", {"grace": 3600, "node_selector": selector})
    assert offer.detail.grace == grace
    assert offer.notes == (f"GKE Autopilot allows this job a `grace` of {grace}s.",)
    assert list(CLUSTERS["GKE Autopilot"].rules(offer.detail.template)) == []


@pytest.mark.parametrize("name", CLUSTERS)
def test_autoscalers_are_told_to_spare_a_job_but_not_a_helper(name):
    detail = offer_of(name).detail
    protection = {"karpenter.sh/do-not-disrupt": "true", SAFE_TO_EVICT: "false"}
    assert protection.items() <= detail.template["metadata"]["annotations"].items()
    assert not protection.keys() & detail.helper["metadata"]["annotations"].keys()


def test_a_user_that_is_named_is_kept_on_openshift():
    security = pod_of("OpenShift", {"user": 0})["securityContext"]
    assert security == {"runAsNonRoot": False, "runAsUser": 0, "runAsGroup": 0}


# LimitRanges.


def limited(**item):
    limits = [{"type": "Container", **item}]
    return StandIn("plain", limitranges=[{"metadata": {"name": "a"}, "spec": {"limits": limits}}])


def test_the_rescue_container_takes_no_cpu_from_a_node_or_a_quota():
    assert requested(pod_of("plain", cpus=8), "cpu") == 8


def test_without_the_right_to_list_limit_ranges_the_usual_minimums_are_met():
    rescue = pod_of(StandIn("plain", limitranges=None))["containers"][1]
    assert rescue["resources"]["requests"] == {"cpu": "100m", "memory": "128Mi"}


@pytest.mark.parametrize("options", [{}, {"memory": "2G"}])
def test_a_job_is_not_taken_past_a_limit_ranges_maximum(options):
    job = pod_of(limited(max={"cpu": "500m", "memory": "2Gi"}), **options)["containers"][0]
    assert job["resources"]["limits"] == {"cpu": "500m", "memory": "2Gi"}


# Claims that only one node can mount.


@pytest.mark.parametrize(
    ("settings", "options"), [({"store": "pvc://work"}, {}), ({}, {"mounts": "pvc://work:/w"})]
)
def test_jobs_that_share_a_claim_for_one_node_go_to_one_node(settings, options):
    template = offer_of(with_claim("ReadWriteOnce"), settings, **options).detail.template
    [term] = template["spec"]["affinity"]["podAffinity"][REQUIRED]
    assert term["topologyKey"] == "kubernetes.io/hostname"
    assert term["labelSelector"]["matchLabels"].items() <= template["metadata"]["labels"].items()


def test_jobs_that_share_a_claim_for_many_nodes_go_anywhere():
    assert "affinity" not in pod_of(with_claim("ReadWriteMany"), {"store": "pvc://work"})


@pytest.mark.parametrize(("mode", "nodes"), [("ReadWriteOnce", 2), ("ReadWriteOncePod", 1)])
def test_a_store_that_a_jobs_pods_could_not_all_mount_is_refused(mode, nodes):
    with pytest.raises(farside.Unsatisfiable, match=f"claim work is {mode}, .* ReadWriteMany"):
        offer_of(with_claim(mode), {"store": "pvc://work"}, nodes=nodes)


def test_a_helper_goes_where_the_settings_let_a_job_go():
    toleration = {"key": "team", "operator": "Exists"}
    patch = {"metadata": {"labels": {"team": "a"}}, "spec": {"tolerations": [toleration]}}
    settings = {"node_selector": {"pool": "ours"}, "pod": patch}
    helper = offer_of("GKE Standard", settings, gpus="L4").detail.helper
    assert helper["spec"]["nodeSelector"] == {"pool": "ours"}
    assert toleration in helper["spec"]["tolerations"]
    assert helper["metadata"]["labels"]["team"] == "a"
    assert requested(helper["spec"], GPU) == 0


@pytest.mark.parametrize("field", ["command", "args"])
def test_a_wrapper_around_the_jobs_command_is_not_taken_for_its_python(field):
    def wrap(template):
        job = template["spec"]["containers"][0]
        job[field] = ["tini", "--", *job.pop("command")]

    detail = offer_of("plain", {"pod": wrap, "python": "/opt/python"}).detail
    rescue = detail.template["spec"]["containers"][1]
    helper = helper_of(detail.helper)["spec"]["containers"][0]
    assert rescue["command"][:2] == helper["command"][:2] == ["/opt/python", "-Ic"]


def test_a_helper_that_binds_a_claim_asks_for_the_jobs_gpus():
    api = with_claim("ReadWriteOnce", "Pending", cluster="EKS with Karpenter")
    detail = offer_of(api, {"store": "pvc://work"}, gpus="L4:2").detail
    helper = helper_of(detail.binding_helper)["spec"]
    assert requested(helper, GPU) == 2
    assert label_keys(helper) == label_keys(detail.template["spec"])


def diagnosed(pod, events=(), age=900):
    wanted = spec_of(parse_options({"cpus": 1, "memory": 1})).resources
    return diagnosis.of_pending_pod(pod, events, age, wanted, autoscaling=False)


def unscheduled(reasons):
    message = (
        f"0/2 nodes are available: {reasons}. preemption: "
        "0/2 nodes are available: 2 Preemption is not helpful for scheduling."
    )
    conditions = [{"type": "PodScheduled", "status": "False", "message": message}]
    return {"status": {"conditions": conditions}}


def test_a_pod_waits_for_those_that_keep_its_claim_on_another_node():
    pod = unscheduled(f"1 Insufficient {GPU}, 1 node(s) didn't match pod affinity rules")
    assert "ReadWriteOnce" in diagnosed(pod).why


def test_a_disk_in_a_zone_without_the_nodes_is_named():
    pod = unscheduled(f"1 Insufficient {GPU}, 1 node(s) had volume node affinity conflict")
    assert "Use a claim whose disk is in the zone of such nodes" in diagnosed(pod).message


@pytest.mark.parametrize(("age", "waits"), [(60, True), (900, False)])
def test_a_disk_that_another_node_keeps_is_not_waited_for_without_end(age, waits):
    message = 'Multi-Attach error for volume "pvc-1" Volume is already used by pod(s) notebook-0'
    events = [{"reason": "FailedAttachVolume", "message": message}]
    pod = {"spec": {"nodeName": "a", "containers": []}, "status": {}}
    assert isinstance(diagnosed(pod, events, age), Waiting) == waits
