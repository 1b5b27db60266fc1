"""A rented machine's boot script. It holds no credential."""

from __future__ import annotations

import inspect
import json
from collections.abc import Mapping
from typing import Any

from farside.backends.cloud.node import boot, metadata
from farside.model.environment import IndexOptions
from farside.node.staging import fetch_uv
from farside.state.build_once import key_of

_FOLDER = "/var/lib/farside"
_FLAGS = {
    "index-url": "--default-index",
    "uv-index": "--index",
    "extra-index-url": "--index",
    "find-links": "--find-links",
}
# A reboot forgets the timer, and on EC2 does not run this script again.
_POWER_OFF = """\
shutdown -h +{minutes}
mkdir -p /var/lib/cloud/scripts/per-boot
printf '#!/bin/sh\\npoweroff\\n' | install /dev/stdin /var/lib/cloud/scripts/per-boot/farside
"""
_DOCKER = """\
command -v docker >/dev/null || { apt-get -q update && apt-get -qy install docker.io; }
systemctl start docker || true
"""
# The log goes through a file, since whatever `setup` leaves running would hold a pipe open.
_WORK = f"""\
touch log; tail -f log &
(set -e; . ./setup.sh; cd {_FOLDER}; exec python3 first_boot.py serve) >>log 2>&1 </dev/null
status=$?; rm -f {boot.PID}
python3 first_boot.py end $status || poweroff
"""
# Services such as Docker may wait for cloud-init, which waits for this script.
_DETACH = """\
[ -w /dev/console ] && exec >/dev/console 2>&1
setsid -f bash work.sh </dev/null || poweroff
"""
# For a cloud that preempts by shutting the system down, which then waits for this.
SHUTDOWN_SCRIPT = f"""\
#!/bin/bash
worker=$(cat {_FOLDER}/{boot.PID}) && kill "$worker" && tail --pid="$worker" -f /dev/null
"""


def has_login(index: str) -> bool:
    """A query may be a token."""
    return "@" in index or "?" in index


def public(indexes: IndexOptions) -> list[tuple[str, str]]:
    """Those of the user's that another machine can use, with no login."""
    return [
        (name, value)
        for name, value in indexes
        if not has_login(value)
        and not value.startswith(("/", "file:"))
        and name not in ("cert", "netrc")
    ]


def _file(name: str, text: str) -> str:
    end = f"END_{key_of(text)[:12]}"
    return f"cat >{name} <<'{end}'\n{text.rstrip()}\n{end}\n"


def boot_script(
    facts: Mapping[str, Any], setup: str, *, power_off: float | None, docker: bool, detach: bool
) -> str:
    """`power_off` is a deadline in seconds, for a cloud that keeps none itself."""
    flags = [f"{_FLAGS[name]}={value}" for name, value in facts["indexes"] if name in _FLAGS]
    flags = [
        *{flag.partition("=")[0] if "default" in flag else flag: flag for flag in flags}.values()
    ]
    sources = {"fetch_uv": fetch_uv, "metadata": metadata, "first_boot": boot}
    return "".join(
        [
            "#!/bin/bash\n",
            _POWER_OFF.format(minutes=int(power_off // 60)) if power_off else "",
            "export FARSIDE_BORN=$(date +%s) HOME=${HOME:-/root} PYTHONUNBUFFERED=1\n",
            f"mkdir -p {_FOLDER} && cd {_FOLDER}\n",
            "[ -e log ] && exec python3 first_boot.py end 0\n",
            _file("facts.json", json.dumps({**facts, "uv": flags})),
            *(_file(f"{name}.py", inspect.getsource(module)) for name, module in sources.items()),
            _file("setup.sh", _DOCKER * docker + setup),
            _file("work.sh", _WORK) + _DETACH if detach else _WORK,
        ]
    )
