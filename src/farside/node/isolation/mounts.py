"""What a job's container sees of the machine around it."""

from __future__ import annotations

import os

from farside.model.attachments import RESUMED, Mount
from farside.node.runner.launch import Launch
from farside.state.files import within
from farside.state.job_folder import HOME

_INPUTS = "/farside-inputs"


def input_mounts(launch: Launch) -> list[Mount]:
    """The sources of the job's inputs, read-only. Its own directory has links to them.

    Each keeps its own path, unless that would hide a part of the project.
    """
    sources = [path for name, path in launch.staged.inputs.items() if name != RESUMED]
    mounts = []
    for source in map(os.path.realpath, (*sources, *launch.staged.linked)):
        overlaps = any(within(top, source) or within(source, top) for top in launch.copy.tops)
        mounts.append(Mount(source, _INPUTS + source if overlaps else source, read_only=True))
    return mounts


def mounts_of(launch: Launch) -> list[Mount]:
    """Everything is at the path that it has outside, so a path means the same on both sides."""
    ours = [launch.staging and launch.staging.runtime_bundle, launch.staged.environment]
    users = map(Mount.of, launch.record.spec.mounts.items())
    mounts = [
        *(Mount(launch.work + top, top) for top in launch.copy.tops),
        *(Mount(folder.path, folder.path) for folder in (launch.folder, launch.kept)),
        Mount(f"{launch.home}/caches", f"{launch.file(HOME)}/.cache"),
        *(Mount(path, path, read_only=True) for path in ours if path),
        *input_mounts(launch),
        *(mount._replace(target=launch.place(mount.target)) for mount in users),
    ]
    # Of two at one place the later wins, and an outer one is made first.
    return sorted({mount.target: mount for mount in mounts}.values(), key=lambda m: len(m.target))


def make_home(launch: Launch) -> None:
    """Make the folders behind the container's HOME. The daemon would make them root's."""
    for folder in (f"{launch.home}/caches", f"{launch.file(HOME)}/.cache"):
        os.makedirs(folder, 0o700, exist_ok=True)
