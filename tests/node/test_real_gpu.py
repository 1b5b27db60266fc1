"""A real NVIDIA card, with CUDA builds of the libraries. Without one, these are skipped.

`python3 scripts/dev.py gpu` runs them. The first card must be whole, and otherwise idle.
"""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
from support import Gate, logged, reaches, wait_for, write

import farside
from farside.node.gpus.busy import find_gpu_users
from farside.node.gpus.discovery import find_gpus
from farside.node.gpus.tools import driver_paths, find_tool, tool_environment

NVIDIA_SMI = find_tool("nvidia-smi", os.environ)
GIB = 2**30


def gpus_here():
    try:
        return [gpu for gpu in find_gpus(os.environ) if gpu.id.startswith("GPU-")]
    except farside.TargetError:
        return []


GPUS = gpus_here()

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (GPUS and find_spec("torch")), reason="needs an NVIDIA GPU"),
]


def ask_nvidia_smi(query):
    words = [NVIDIA_SMI, query, f"--id={GPUS[0].id}", "--format=csv,noheader,nounits"]
    output = subprocess.check_output(words, text=True, env=tool_environment(os.environ))
    return output.strip().splitlines()


def memory_in_use():
    """In MiB: the card's own figure, or if it has none, the sum of its programs'."""
    (used,) = ask_nvidia_smi("--query-gpu=memory.used")
    if used.isdecimal():
        return int(used)
    return sum(map(int, ask_nvidia_smi("--query-compute-apps=used_memory")))


@pytest.fixture(autouse=True)
def card(home, tmp_path, monkeypatch):
    """The machine's first card, which is the only one that farside is shown."""
    (tmp_path / "bin/nvidia-smi").unlink()
    (tmp_path / "bin/nvidia-smi").symlink_to(NVIDIA_SMI)
    for name, value in driver_paths(os.environ).items():  # For the plain runs.
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", GPUS[0].id)
    write(home / "config.toml", "[targets.local]\ngrace = 1\n")
    uuid, model, mebibytes = ask_nvidia_smi("--query-gpu=uuid,name,memory.total")[0].split(", ")
    memory = int(mebibytes) * 2**20 if mebibytes.isdecimal() else GPUS[0].memory
    return {"id": uuid, "model": model, "memory": memory}


def cards_seen_by_torch():
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [f"GPU-{torch.cuda.get_device_properties(n).uuid}" for n in range(count)]


def test_the_card_is_found(user, card):
    report = json.loads(user.farside("doctor", "--json").stdout)
    assert report["gpus"] == [{"id": card["id"], "vendor": "nvidia", "model": card["model"]}]


def test_a_job_gets_the_card_by_count_model_or_memory(card):
    seen = farside.task(cards_seen_by_torch)
    assert seen.options(gpus=1).run() == [card["id"]]
    assert seen.options(gpus=f"{card['model']}:1").run() == [card["id"]]
    assert seen.options(gpus=1, gpu_memory=card["memory"] // 2).run() == [card["id"]]


def test_each_cards_number_leads_cuda_to_that_card(monkeypatch):
    def look():
        return os.environ["CUDA_VISIBLE_DEVICES"], cards_seen_by_torch()

    for gpu in GPUS:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpu.id)
        number, seen = farside.task(look, gpus=1, preload=False).run()
        assert (number.isdecimal(), seen) == (True, [gpu.id])


def test_doctor_proves_this_machine(user, card):
    report = user.farside("doctor", "local", "--run").stdout
    assert f"exactly its card ({card['model']}" in report


def test_more_memory_than_the_card_has_is_refused(card):
    with pytest.raises(farside.Unsatisfiable, match=card["model"]):
        farside.task(cards_seen_by_torch, gpus=1, gpu_memory=2 * card["memory"]).submit()


def test_one_forkserver_gives_and_hides_the_card_in_turn(user, card):
    done = user.script("""
        import os, torch, farside

        def look():
            return torch.cuda.is_available(), torch.cuda.device_count(), os.getppid()

        for gpus in (None, 1, None, 1):
            print(*farside.task(look, gpus=gpus).run()[:2])
    """)
    assert done.stdout.splitlines() == ["False 0", "True 1", "False 0", "True 1"]


def test_a_second_job_waits_for_the_card(card):
    gate = Gate()
    first = farside.task(lambda: gate(cards_seen_by_torch()), gpus=1).submit()
    logged(first, "at the gate")
    second = farside.task(cards_seen_by_torch, gpus=1).submit()
    assert second.status().message.startswith("Waiting for 1 GPU (0 of 1 free)")
    gate.open()
    assert first.result() == second.result() == [card["id"]]


TRAINING = """
    import torch
    from torch import nn

    def train():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(), nn.Linear(64, 1)).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        data = torch.utils.data.TensorDataset(torch.randn(256, 16), torch.randn(256, 1))
        loader = torch.utils.data.DataLoader(data, 32, shuffle=True, num_workers=2, pin_memory=True)
        for x, y in loader:
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(x.cuda()), y.cuda())
            loss.backward()
            optimizer.step()
        return loss.item()
"""


def test_training_gives_the_plain_loss_as_a_command_and_as_a_function_cold_and_warm(user):
    write("plain.py", TRAINING + "\n    print(train())\n")
    plain = user.run("plain.py").stdout
    assert user.farside("run", "--gpus", "1", "plain.py").stdout == plain
    submit = """
    import farside
    for warm in (False, True, True):
        print(farside.task(train, gpus=1, preload=warm).run())
    """
    assert user.script(TRAINING + submit).stdout == 3 * plain


def test_a_script_that_has_used_the_card_itself_can_submit_its_tensors(user):
    done = user.script("""
        import torch, farside

        weights = torch.arange(4.0, device="cuda")
        model = torch.nn.Linear(4, 1).cuda()

        def apply(x):
            return model(weights * x)

        result = farside.task(apply, gpus=1).run(torch.ones(4, device="cuda"))
        print(result.device, torch.equal(result, model(weights)))
    """)
    assert done.stdout == "cuda:0 True\n"


def test_the_scripts_cuda_settings_reach_the_job(user):
    done = user.script("""
        import torch, farside

        torch.backends.cuda.matmul.allow_tf32 = True
        torch.backends.cudnn.benchmark = True
        torch.set_default_device("cuda")

        def product():
            torch.manual_seed(0)
            x = torch.randn(512, 512)
            return x.device.type, torch.backends.cudnn.benchmark, (x @ x).sum().item()

        print(farside.task(product, gpus=1).run() == product())
    """)
    assert done.stdout == "True\n"


def test_a_compiled_function_runs_warm(user):
    done = user.script("""
        import torch, farside

        @torch.compile
        def fused(x):
            return (x.sin() + x.cos()).sum()

        def work():
            return fused(torch.zeros(8, device="cuda")).item()

        print(farside.task(work, gpus=1).run())
    """)
    assert done.stdout == "8.0\n"


def test_ranks_meet_over_nccl(user):
    write(
        "ranks.py",
        """
        import os, torch, torch.distributed as dist

        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        total = torch.ones(1, device="cuda")
        dist.all_reduce(total)
        print("total", total.item())
        dist.destroy_process_group()
        """,
    )
    assert "total 1.0" in user.farside("run", "--gpus=1", "--processes=gpu", "ranks.py").stdout


def test_the_receipt_has_the_cards_figures():
    def work():
        import time

        import torch

        held = torch.empty(4 * GIB, dtype=torch.uint8, device="cuda")
        x = torch.randn(4096, 4096, device="cuda")
        end = time.monotonic() + 12  # The figures are samples over time.
        while time.monotonic() < end:
            (x @ x).sum().item()
        return held.numel()

    job = farside.task(work, gpus=1, memory="4GiB").submit()
    assert job.result() == 4 * GIB
    usage = job.status().usage
    assert 4 * GIB < usage.gpu_peak_memory < 8 * GIB
    assert usage.gpu_utilization > 0.4
    assert usage.peak_memory < 4 * GIB
    assert (usage.gpus, usage.unused_gpus) == (1, 0)


def test_a_job_that_trains_on_the_cpu_is_told_so(user):
    write("on_cpu.py", "import time, torch\nassert torch.cuda.is_available()\ntime.sleep(12)\n")
    assert "never seen to use its GPU" in user.farside("run", "--gpus=1", "on_cpu.py").stderr


def test_a_job_that_uses_the_card_only_at_its_end_is_not_blamed(user):
    write("late.py", "import time, torch\ntime.sleep(8)\nprint(torch.ones(1).cuda().item())\n")
    assert "never seen" not in user.farside("run", "--gpus=1", "late.py").stderr


def test_a_job_that_loads_pytorch_with_no_gpu_is_told_so(user):
    write("forgot.py", "import time, torch\ntime.sleep(5)\n")
    assert "loaded PyTorch but asked for no GPU" in user.farside("run", "forgot.py").stderr


def test_running_out_of_the_cards_memory_raises_torchs_error(card):
    import torch

    def work():
        torch.empty(2 * card["memory"], dtype=torch.uint8, device="cuda")

    with pytest.raises(torch.OutOfMemoryError):
        farside.task(work, gpus=1).run()


def test_a_cancelled_job_leaves_nothing_on_the_card():
    gate = Gate()

    def work():
        import torch

        gate(torch.ones(1, device="cuda"))

    before = memory_in_use()
    job = farside.task(work, gpus=1).submit()
    logged(job, "at the gate")
    assert memory_in_use() > before + 64
    job.cancel()
    reaches(job, "cancelled")
    wait_for(lambda: memory_in_use() < before + 64)


@pytest.mark.skipif(not find_spec("jax"), reason="needs JAX")
def test_jax_is_given_the_card_or_not(user):
    write("platform_.py", "import jax\nprint(jax.numpy.ones(1).device.platform)\n")
    assert user.farside("run", "--gpus=1", "platform_.py").stdout == "gpu\n"
    assert user.farside("run", "platform_.py").stdout == "cpu\n"


def test_another_programs_use_of_the_card_is_seen():
    wait_for(lambda: GPUS[0] not in find_gpu_users(os.environ))
    size = GPUS[0].memory // 10 + GIB  # In a container, only its memory may show.
    holding = f"torch.ones({size}, dtype=torch.uint8, device='cuda')"
    program = f"import torch; x = {holding}; print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as other:
        other.stdout.readline()
        users = find_gpu_users(os.environ)
        other.communicate(b"\n")
    assert GPUS[0] in users
