"""Where one user's state lies, and where the agent that serves it can be reached."""

from __future__ import annotations

import os
import stat
import sys
import zlib
from dataclasses import dataclass
from functools import cached_property

from farside.model.errors import TargetError
from farside.state.files import append, read_bytes, stamp, write_whole
from farside.state.job_folder import COLLECTED, JobFolder

# A Linux home may be shared by many hosts. A Mac's is not, and its name changes with the network.
HOST = os.uname().nodename if sys.platform == "linux" else "localhost"
SCRATCH_LINK = "cluster/scratch"  # In a state folder.
CLAIMS_FOLDER = "/tmp/farside-claims"  # See node/agent/host_claims.py.


def _scope() -> str:
    """The name of what one agent serves, which is usually the host.

    The jobs that a job in a copy submits have an agent of their own, which ends with it.
    """
    return HOST + os.environ.get("FARSIDE_SCOPE", "")


def runtime_folder() -> str:
    """This user's private folder for sockets and locks, which is made if need be.

    It is not in the home, which may be on NFS or too long a path for a socket. Nor is it under
    TMPDIR or XDG_RUNTIME_DIR, which differ between logins: one home has one agent.
    """
    folder = f"/tmp/farside-{os.getuid()}"
    try:
        found = os.lstat(folder)
    except FileNotFoundError:
        os.makedirs(folder, 0o700, exist_ok=True)
        found = os.lstat(folder)
    is_own_folder = found.st_uid == os.getuid() and stat.S_ISDIR(found.st_mode)
    is_open_to_others = found.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    if not is_own_folder or is_open_to_others:
        raise TargetError(f"{folder} is not a private folder of yours; have it removed.")
    return folder


@dataclass(frozen=True)
class Home:
    """A state folder, and the paths within it. See docs/internals/storage.md."""

    path: str
    may_use_scratch: bool = True

    def job(self, job: str) -> JobFolder:
        return JobFolder(f"{self.path}/jobs/{job}")

    def away(self, job: str = "") -> str:
        """The path of a job's empty file in `away/`, or with no job that of the folder.

        A job on another machine has such a file until it is seen to have ended.
        """
        return f"{self.path}/away/{job}"

    def jobs_away(self) -> list[str]:
        return os.listdir(self.away()) if os.path.isdir(self.away()) else []

    def is_away(self, job: str) -> bool:
        return os.path.exists(self.away(job))

    def mark_remote(self, job: str) -> None:
        self.make(f"{self.path}/away")
        append(self.away(job), b"")

    def last_collection(self) -> str:
        """A key that differs after each `farside gc`, when what was here before may have gone."""
        return str(stamp(f"{self.path}/{COLLECTED}"))

    def note_collection(self) -> None:
        """Change `last_collection`, by an empty file: that needs no block of a full disk."""
        write_whole(f"{self.path}/{COLLECTED}", [])

    def identity(self) -> str:
        """Like `name`, but not the same on two laptops whose hosts and paths are."""
        path = f"{self.path}/identity"
        if not os.path.exists(path):
            self.make(self.path)
            append(path, os.urandom(8).hex().encode())
        # Two processes may both have appended, so only the first one's digits count.
        return self.name + read_bytes(path, size=16).decode()

    @property
    def is_rented(self) -> bool:
        """Whether this is the folder of a rented machine, which is there for its jobs alone."""
        return os.path.exists(f"{self.path}/rented")

    def mark_rented(self) -> None:
        append(f"{self.path}/rented", b"")

    @property
    def blobs(self) -> str:
        return f"{self.path}/blobs"

    @property
    def environments(self) -> str:
        return f"{self.bulk}/environments"

    @property
    def inputs(self) -> str:
        return f"{self.bulk}/inputs"

    @property
    def images(self) -> str:
        return f"{self.bulk}/images"

    @property
    def caches(self) -> str:
        return f"{self.bulk}/caches"

    @property
    def scratch_link(self) -> str:
        return f"{self.path}/{SCRATCH_LINK}"

    @property
    def bulk(self) -> str:
        """The folder of what is large and can be made again. A cluster's may be on its scratch."""
        if self.may_use_scratch and os.path.islink(self.scratch_link):
            return os.readlink(self.scratch_link)
        return self.path

    @cached_property
    def host(self) -> str:
        """The folder of this machine's queue. A cluster has one for all its machines."""
        if os.path.isdir(self.cluster):
            return self.cluster
        return f"{self.path}/hosts/{_scope()}"

    @property
    def cluster(self) -> str:
        return f"{self.path}/cluster"

    @property
    def queue(self) -> str:
        return f"{self.host}/queue"

    @property
    def log(self) -> str:
        return f"{self.host}/agent.log"

    def queue_entry(self, job: str) -> str:
        return f"{self.queue}/{job}"

    def queued(self) -> list[str]:
        """The jobs that have a queue entry: all that are not finished."""
        names = os.listdir(self.queue) if os.path.isdir(self.queue) else []
        return [name for name in names if not name.startswith(".")]

    def make(self, folder: str) -> None:
        """Create a folder of the home, and those above it, for this user alone."""
        if os.path.isdir(folder):
            return
        if folder != self.path:
            self.make(os.path.dirname(folder))
        os.makedirs(folder, 0o700, exist_ok=True)

    @property
    def name(self) -> str:
        """A short name that only this home, on this host, has."""
        name = os.fsencode(f"{_scope()}:{self.path}")
        return f"{zlib.crc32(name):08x}{zlib.crc32(name[::-1]):08x}"

    @property
    def _runtime_prefix(self) -> str:
        return f"{runtime_folder()}/{self.name}"

    @property
    def lock(self) -> str:
        """The path of the lock that this home's agent holds."""
        return f"{self._runtime_prefix}.lock"

    @property
    def agent_socket(self) -> str:
        return f"{self._runtime_prefix}.agent"

    @property
    def is_cluster(self) -> bool:
        """Whether it is a cluster's, where several agents may be at work together."""
        return self.host == self.cluster

    def runner_socket(self, job: str, attempt: int) -> str:
        return f"{self._runtime_prefix}.{job}-{attempt}"
