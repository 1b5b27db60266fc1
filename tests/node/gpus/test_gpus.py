"""Which GPUs a job gets, with pretend vendor tools. Everything from their output on is real."""

import json
import os
import subprocess
import sys

import pytest
from cards import A100, HOSTS, Host, install, slice_uuid, small_library, uuid
from support import Gate, fake_nvidia, fake_tool, logged, write

import farside
from farside.model.resources import GpuRequest, Resources
from farside.model.units import GIB
from farside.node.agent.shares import Need, Pool, pick_gpus
from farside.node.gpus import Gpu
from farside.node.gpus.discovery import find_gpus
from farside.node.gpus.naming import hand_out
from farside.node.machine import all_memory

visible = farside.task(lambda: os.environ["CUDA_VISIBLE_DEVICES"], cpus=0.1)


def test_gpus_are_handed_out_exclusively(home):
    fake_nvidia("NVIDIA L4", "NVIDIA L4")
    gates = [Gate("a"), Gate("b")]
    hold = farside.task(lambda gate: gate(visible()), gpus=1, cpus=0.1)
    holders = [hold.submit(gate) for gate in gates]
    third = visible.options(gpus=1).submit()
    assert third.status().message == "Waiting for 1 GPU (0 of 2 free); 1st in the queue."
    assert visible.run() == ""
    gates[1].open()
    assert third.result() == holders[1].result() == "1"
    gates[0].open()
    assert holders[0].result() == "0"


@pytest.mark.slow
def test_models_alternatives_and_all(home):
    fake_nvidia("NVIDIA A100-SXM4-80GB", "Tesla T4", "NVIDIA A100-SXM4-80GB")
    given = {"a100:2": "0,2", "T4": "1", "all": "0,1,2", ("L4:1", "T4:1"): "1", "A100:all": "0,2"}
    for gpus, numbers in given.items():
        assert visible.options(gpus=gpus).run() == numbers
    with pytest.raises(
        farside.Unsatisfiable, match=r"3 A100 GPUs, .* 2 x NVIDIA A100.*1 x Tesla T4"
    ):
        visible.options(gpus="A100:3").submit()


@pytest.mark.parametrize(
    ("asked", "model", "matches"),
    [
        ("A10", "NVIDIA A100-PCIE-40GB", False),
        ("L4", "NVIDIA L40S", False),
        ("A100-80GB", "NVIDIA A100 80GB PCIe", True),
        ("A100-80GB", "NVIDIA A100-PCIE-40GB", False),
        ("rtx4090", "NVIDIA GeForce RTX 4090", True),
        ("nvidia", "Tesla T4", True),
    ],
)
def test_a_model_matches_by_whole_words(asked, model, matches):
    assert GpuRequest.parse(asked).matches("nvidia", model) == matches


# What is found.


@pytest.mark.parametrize(
    ("host", "inherited", "ids"),
    [
        ("A100 server", "2,0", [uuid(2), uuid(0)]),
        ("A100 server", uuid(1)[:8], [uuid(1)]),
        ("A100 server", "1,9,2", [uuid(1)]),
        ("A100 server", "", []),
        ("A100 server", "-1", []),
        ("A100 server", "MIG-GPU-7f3a/1/0", ["MIG-GPU-7f3a/1/0"]),
        ("MIG", slice_uuid(0, 1), [slice_uuid(0, 1)]),
        ("MIG", "0", [slice_uuid(0, number) for number in range(3)]),
        ("a lost card", "1,2", [uuid(2)]),
    ],
)
def test_only_inherited_gpus_are_found(home, host, inherited, ids):
    install(host)
    found = find_gpus({**os.environ, "CUDA_VISIBLE_DEVICES": inherited})
    assert [gpu.id for gpu in found] == ids


@pytest.mark.slow
def test_a_job_gets_an_inherited_card_by_its_number_in_pci_order(home, monkeypatch):
    install("A100 server")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"3,{uuid(1)}")
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
    look = farside.task(lambda: (visible(), os.environ["CUDA_DEVICE_ORDER"]))
    assert look.options(gpus="all").run() == ("3,1", "PCI_BUS_ID")
    with pytest.raises(farside.Unsatisfiable, match="with CUDA_VISIBLE_DEVICES=3,GPU-"):
        look.options(gpus=3).submit()


def test_another_order_of_cards_is_refused(home):
    with pytest.raises(farside.SpecError, match="another job's card"):
        visible.options(gpus=1, env={"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}).submit()


@pytest.mark.parametrize("host", ["a lost card", "a lost card and an old driver"])
def test_a_lost_card_leaves_the_others_usable(home, host):
    install(host)
    assert [gpu.id for gpu in find_gpus(os.environ)] == [uuid(0), uuid(2)]


def test_a_card_that_reports_no_memory_has_the_systems(home):
    install("DGX Spark")
    assert visible.options(gpu_memory=all_memory() // 2, gpu_share=True).run() == "0"


def test_a_broken_driver_is_reported_and_stops_only_gpu_jobs(user):
    install("a driver that was upgraded")
    with pytest.raises(farside.TargetError, match=r"nvidia-smi failed.*version mismatch"):
        visible.options(gpus=1).submit()
    assert visible.run() == ""
    assert "version mismatch" in user.farside("doctor", status=125).stdout


# MIG.


@pytest.mark.parametrize(
    ("host", "gpus", "gpu_memory", "ids"),
    [
        ("MIG", 1, 0, [uuid(1)]),
        ("MIG", "A100", 0, [uuid(1)]),
        ("MIG", "all", 0, [uuid(1)]),
        ("MIG", 2, 0, []),
        ("MIG", "1g.10gb", 0, [slice_uuid(0, 2)]),
        ("MIG", "MIG:2", 0, [slice_uuid(0, 0), slice_uuid(0, 1)]),
        ("only MIG", 1, 40 * GIB, [slice_uuid(0, 0)]),
        ("only MIG", 1, 41 * GIB, []),
        ("only MIG", 2, 0, []),
        ("only MIG", "A100-80GB", 0, []),
    ],
)
def test_a_slice_is_given_by_name_or_where_there_is_no_whole_card(
    home, host, gpus, gpu_memory, ids
):
    install(host)
    pool = Pool(cpus=1, memory=0, cores=(), gpus=tuple(find_gpus(os.environ)))
    picked = pick_gpus(Need(Resources(gpus=gpus), pool, gpu_memory=gpu_memory), held=[])
    assert [gpu.id for gpu in picked or ()] == ids


@pytest.mark.slow
def test_jobs_run_side_by_side_on_the_slices_of_one_card(gate):
    install("only MIG")
    hold = farside.task(lambda: gate(visible()), gpus=1, cpus=0.1)
    jobs = [hold.submit() for _ in range(2)]
    for job in jobs:
        logged(job, "at the gate")
    gate.open()
    assert [job.result() for job in jobs] == [slice_uuid(0, 0), slice_uuid(0, 1)]


# What a job's cards are called, as it starts.


def handed(host, ids, container_arguments=None, **variables):
    install(host)
    granted = [Gpu(id, "nvidia", model="") for id in ids]
    return hand_out(granted, {**os.environ, **variables}, container_arguments)


SEES_ONLY_TWO = Host((A100, A100))  # As in a pod or a device cgroup.


@pytest.mark.parametrize(
    ("host", "granted", "ids"),
    [
        pytest.param("H100 server", [uuid(7), uuid(2)], ["7", "2"], id="a host"),
        pytest.param("H100 server", ["5"], ["5"], id="a scheduler that hides nothing"),
        pytest.param(SEES_ONLY_TWO, ["0", "1"], ["0", "1"], id="one that hides and renumbers"),
        pytest.param(SEES_ONLY_TWO, ["1", "3"], ["0", "1"], id="one that only hides"),
        pytest.param(SEES_ONLY_TWO, [uuid(0), uuid(1)], ["0", "1"], id="a pod"),
        pytest.param("a lost card", [uuid(2)], [uuid(2)], id="beside a lost card"),
        pytest.param("a lost card", ["2"], [uuid(2)], id="a number beside a lost card"),
        pytest.param("MIG", [uuid(1)], [uuid(1)], id="beside a sliced card"),
        pytest.param("only MIG", ["0"], ["0"], id="a scheduler's number for a slice"),
    ],
)
def test_a_card_has_its_number_unless_that_could_lead_to_another(home, host, granted, ids):
    handout = handed(host, granted)
    assert (handout.ids, handout.problem) == (ids, "")


def test_under_mps_a_card_has_its_uuid(home):
    assert handed("A100 server", [uuid(2)], CUDA_MPS_PIPE_DIRECTORY="/mps").ids == [uuid(2)]


@pytest.mark.parametrize(
    ("arguments", "ids"),
    [
        ([], ["0", "1"]),
        (["--device=/dev/infiniband"], ["0", "1"]),
        (["--privileged"], [uuid(2), uuid(3)]),
    ],
)
def test_a_container_counts_from_zero_unless_it_may_see_other_cards(home, arguments, ids):
    assert handed("A100 server", [uuid(2), uuid(3)], arguments).ids == ids


@pytest.mark.parametrize(
    ("host", "granted", "cause"),
    [
        ("no driver", "0", "couldn't communicate with the NVIDIA driver"),
        ("no card", "0", "No devices were found"),
        ("a lost card", "1", "Unable to determine the device handle for GPU1"),
        ("A100 server", "4", "it has only 4"),
    ],
)
def test_a_card_that_cannot_be_reached_is_a_problem(home, host, granted, cause):
    assert cause in handed(host, [granted]).problem


def test_a_failure_of_nvidia_smi_alone_stops_no_job(home):
    no_library = Host(failure=(12, "NVIDIA-SMI couldn't find libnvidia-ml.so library"))
    handout = handed(no_library, [uuid(1)])
    assert (handout.ids, handout.problem) == ([uuid(1)], "")


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="needs a machine with no driver")
def test_a_pod_that_was_promised_a_card_and_has_no_device_is_a_problem(home):
    assert "runtime class" in handed(Host(), [uuid(0)]).problem


@pytest.mark.slow
def test_a_job_whose_card_is_lost_while_it_waits_fails_at_its_start(gate):
    install(Host((A100, A100)))
    first = farside.task(gate, gpus=2).submit()
    logged(first, "at the gate")
    second = visible.options(gpus=2).submit()
    install(HOSTS["a lost card"])
    gate.open()
    status = second.wait()
    assert status.reason == "setup"
    assert "cannot be reached" in status.message
    assert "GPU1: 0000:27:00.0: Unknown Error" in status.message


def test_a_job_without_gpus_can_submit_one_with(home):
    fake_nvidia("L4")
    assert farside.task(lambda: visible.options(gpus=1).run(), cpus=1).run() == "0"


@pytest.mark.slow
def test_a_jobs_child_is_not_given_the_card_of_another(gate):
    install("A100 server")
    logged(farside.task(gate, gpus=1, cpus=0.1).submit(), "at the gate")
    parent = farside.task(lambda: (visible(), visible.options(gpus=1).run()), gpus=1, cpus=0.1)
    assert parent.run() == ("1", "2")


@pytest.mark.slow
def test_a_driver_that_the_node_mounts_is_on_the_paths(user, tmp_path):
    """The submitter has a /usr/local of its own, in which the driver lies as in a pod of GKE's."""
    driver = tmp_path / "layer/nvidia"
    (driver / "bin").mkdir(parents=True)
    (tmp_path / "bin/nvidia-smi").unlink()
    install("A100 server", driver / "bin")
    small_library(driver / "lib64/libpretend-cuda.so.1")
    write(
        "load.py",
        """
        import ctypes, shutil, sys, farside

        def load():
            return bool(ctypes.CDLL("libpretend-cuda.so.1")), shutil.which("nvidia-smi")

        if sys.argv[1:]:
            print(*load())
        else:
            farside.command([sys.executable, "load.py", "job"], gpus=1).run()
            for preload in (True, False):
                task = farside.task(load, gpus=1, env={"LD_LIBRARY_PATH": "/own"})
                print(*task.options(preload=preload).run())
        """,
    )
    mount = f"mount -t overlay -o lowerdir={driver.parent}:/usr/local overlay /usr/local"
    apart = ["unshare", "--mount", "sh", "-c"]
    if subprocess.run([*apart, mount], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    output = subprocess.check_output([*apart, f"{mount} && {sys.executable} load.py"], text=True)
    assert output.splitlines() == ["True /usr/local/nvidia/bin/nvidia-smi"] * 3


# Stopping.


def test_a_gpu_job_has_a_long_grace_unless_its_target_says_otherwise(home):
    fake_nvidia("L4")
    task = farside.command("true", gpus=1)
    assert task.plan()._json()["request"]["grace"] == 1
    write(home / "config.toml", "")
    assert task.plan()._json()["request"]["grace"] == 120


@pytest.mark.slow
def test_a_gpu_job_that_has_nothing_to_save_does_not_use_its_grace(gate, home):
    write(home / "config.toml", "")
    fake_nvidia("L4")
    job = farside.task(gate, gpus=1).submit()
    logged(job, "at the gate")
    job.cancel()
    assert job.wait(timeout=60).state == "cancelled"


# AMD.

MI300X = {
    "asic": {"market_name": "AMD Instinct MI300X"},
    "vram": {"type": "HBM", "size": {"value": 196592, "unit": "MB"}},
}
ROWS = [{"gpu": number, **MI300X} for number in range(3)]
ROCM_SMI_CARD = {"Card Series": "AMD Instinct MI300X", "VRAM Total Memory (B)": "206141652992"}


@pytest.mark.parametrize(
    ("tool", "answer"),
    [
        ("amd-smi", json.dumps(ROWS, indent=4)),
        ("amd-smi", "WARNING: User is missing a group [video]\n" + json.dumps({"gpu_data": ROWS})),
        ("rocm-smi", json.dumps({f"card{number}": ROCM_SMI_CARD for number in range(3)})),
    ],
    ids=["amd-smi 6", "amd-smi 7", "rocm-smi"],
)
def test_amds_tools_give_models_and_memory(home, tool, answer):
    fake_tool(tool, f"print({answer!r})")
    model = "AMD Instinct MI300X"
    assert find_gpus(os.environ) == [Gpu(id, "amd", model, 196592 * 2**20) for id in "012"]


def test_an_amd_card_with_no_facts_is_still_a_card(home):
    fake_tool("amd-smi", f"print({json.dumps([{'gpu': 0, 'asic': 'N/A', 'vram': 'N/A'}])!r})")
    assert find_gpus(os.environ) == [Gpu("0", "amd", "AMD GPU")]


def test_a_job_sees_only_its_own_amd_gpus(home, monkeypatch):
    fake_tool("amd-smi", f"print({json.dumps(ROWS)!r})")
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "1,2")
    look = farside.task(
        lambda: (os.getenv("ROCR_VISIBLE_DEVICES"), os.getenv("HIP_VISIBLE_DEVICES"))
    )
    assert look.options(gpus="amd:2").run() == ("1,2", "0,1")
    assert look.options(gpus="MI300X").run() == ("1", "0")
    assert look.run() == ("", "-1")
