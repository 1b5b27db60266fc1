"""A rented machine's boot script. It holds no credential."""

from __future__ import annotations

import ast
import inspect
import json
import sys
from functools import cache

from farside.backends.cloud.node import boot
from farside.backends.cloud.node.guest import Guest
from farside.backends.cloud.node.rented import BootSettings
from farside.backends.cloud.providers.base import Provider
from farside.model.environment import IndexOptions
from farside.model.errors import TargetError
from farside.model.stored import to_fields
from farside.node.staging import fetch_uv
from farside.state.build_once import key_of

_FOLDER = "/var/lib/farside"
_UV_FLAGS = {
    "index-url": "--default-index",
    "uv-index": "--index",
    "extra-index-url": "--index",
    "find-links": "--find-links",
}
# A reboot forgets the timer, and cloud-init does not run this script again.
_POWER_OFF = """\
shutdown -h +{minutes}
mkdir -p /var/lib/cloud/scripts/per-boot
printf '#!/bin/sh\\npoweroff\\n' | install /dev/stdin /var/lib/cloud/scripts/per-boot/farside
"""
# A machine that already has a log has rebooted, and ends.
_PREPARE = f"""\
export FARSIDE_BORN=$(date +%s) HOME=${{HOME:-/root}} PYTHONUNBUFFERED=1
mkdir -p {_FOLDER} && cd {_FOLDER}
[ -e log ] && exec python3 first_boot.py end 0
"""
_DOCKER = """\
command -v docker >/dev/null || { apt-get -q update && apt-get -qy install docker.io; }
systemctl start docker || true
"""
# The log goes through a file, since whatever `setup` leaves running would hold a pipe open.
_WORK = f"""\
touch log; tail -f log &
(set -e; . ./setup.sh; cd {_FOLDER}; exec python3 first_boot.py serve) >>log 2>&1 </dev/null
status=$?; rm -f {boot.PID_FILE}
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
worker=$(cat {_FOLDER}/{boot.PID_FILE}) && kill "$worker" && tail --pid="$worker" -f /dev/null
"""


def has_login(index: str) -> bool:
    """Whether an index's URL holds a secret: a user name, or a query, which may be a token."""
    return "@" in index or "?" in index


def public_indexes(indexes: IndexOptions) -> list[tuple[str, str]]:
    """The user's options for indexes that another machine can use, with no login."""
    public = []
    for name, value in indexes:
        is_local = value.startswith(("/", "file:")) or name in ("cert", "netrc")
        if not is_local and not has_login(value):
            public.append((name, value))
    return public


def boot_script(provider: Provider, settings: BootSettings, *, setup: str, docker: bool) -> str:
    """The script that sets a machine's deadline, runs `setup` and a worker, and then ends it."""
    parts = ["#!/bin/bash\n"]
    if not provider.keeps_deadline:
        parts.append(_POWER_OFF.format(minutes=int(settings.lease.lifetime // 60)))
    parts.append(_PREPARE)
    files = {
        boot.SETTINGS_FILE: json.dumps({**to_fields(settings), "uv": _uv_flags(settings.indexes)}),
        "fetch_uv.py": inspect.getsource(fetch_uv),
        "guest.py": _guest_source(provider.guest),
        "first_boot.py": inspect.getsource(boot),
        "setup.sh": _DOCKER + setup if docker else setup,
    }
    parts += [_writing(name, text) for name, text in files.items()]
    if provider.has_cloud_init:
        parts += [_writing("work.sh", _WORK), _DETACH]
    else:
        parts.append(_WORK)
    return "".join(parts)


def _writing(name: str, text: str) -> str:
    """The shell lines that write a file."""
    end = f"END_{key_of(text)[:12]}"
    return f"cat >{name} <<'{end}'\n{text.rstrip()}\n{end}\n"


def _uv_flags(indexes: IndexOptions) -> list[str]:
    """The options for indexes as uv's flags, each once. uv takes one default index: the last."""
    flags = {}
    for name, value in indexes:
        if name in _UV_FLAGS:
            flag = f"{_UV_FLAGS[name]}={value}"
            flags[name if name == "index-url" else flag] = flag
    return list(flags.values())


@cache
def _guest_source(guest: type) -> str:
    """The source of a guest's module. One that could not end its machine is refused."""
    name = f"{guest.__module__}.{guest.__qualname__}"
    if not issubclass(guest, Guest):
        raise TargetError(f"The guest {name} must have `preempted`, `secret` and `end`.")
    source = inspect.getsource(sys.modules[guest.__module__])
    for module in _imported_at_top(source):
        if module.partition(".")[0] not in sys.stdlib_module_names:
            raise TargetError(
                f"The guest {name} cannot be loaded on a rented machine, since its module imports "
                f"{module}. It must be in a module of its own that needs only the standard library."
            )
    return source


def _imported_at_top(source: str) -> list[str]:
    modules = []
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Import):
            modules += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            leading_dots = "." * statement.level
            modules.append(leading_dots + (statement.module or ""))
    return modules
