"""Measurements on this machine."""

import os
import sys
from pathlib import Path

import farside
from benchmarks.targets.timing import runs, side_by_side


def distributed():
    Path("rank.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.all_reduce(torch.ones(1))\n"
        "dist.destroy_process_group()\n"
    )
    theirs = runs(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "rank.py")
    ours = runs(sys.executable, "-m", "farside", "run", "--processes=2", "rank.py")

    def all_reduce():
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()

    function = farside.task(all_reduce, processes=2)
    base, *taken = side_by_side(theirs, ours, lambda: function.submit().result(), rounds=7)
    for kind, each in zip(("`farside run`", "a function"), taken):
        yield f"two PyTorch processes, by {kind}", each, "`torchrun`", base


def snapshot():
    from farside.client.targets import current_home
    from farside.model.record import Destination
    from farside.model.spec import JobSpec
    from farside.pack.project_bundle import ProjectBundle
    from farside.pack.snapshot import CodeReferences

    for number in range(10_000):
        path = Path(f"part{number // 1000}/folder{number // 50}/file{number}.py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"NUMBER = {number}\n" * 50)
    for words in ("init", "add .", "-c user.name=b -c user.email=b@example.org commit -m all"):
        runs("git", *words.split())()
    arguments = (
        current_home(),
        os.getcwd(),
        CodeReferences([], [], set(), {}),
        JobSpec(),
        Destination(True),
    )
    base, ours = side_by_side(
        runs("git", "status"), lambda: ProjectBundle(*arguments).code(), rounds=41
    )
    yield "snapshot of 10,000 unchanged files", ours, "`git status`", base
