"""`farside exec`, on the far side. Its arguments are in hex, which no shell changes."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from farside.backends.api import ExecCommand
from farside.backends.rpc.node.codec import HandlerSpec
from farside.backends.rpc.node.server import make_handler
from farside.model.errors import Error
from farside.model.status import EXIT_REFUSED
from farside.state.home import Home


def exec_program(
    home: str, runtime_bundle: str, cls: type, job: str, command: Sequence[str], *, terminal: bool
) -> list[str]:
    """What follows `python -c` to call `main` there. `cls` has the method `exec_command`."""
    order = json.dumps([home, HandlerSpec.of(cls).cls, job, command, terminal])
    program = (
        "import sys;sys.path.insert(0,bytes.fromhex(sys.argv.pop()).decode());"
        f"from {__name__} import main;main()"
    )
    return [program, order.encode().hex(), runtime_bundle.encode().hex()]


def _refuse(cause: str) -> NoReturn:
    print(f"farside: {cause}", file=sys.stderr)
    sys.exit(EXIT_REFUSED)


def main() -> None:
    path, cls, job, command, terminal = json.loads(bytes.fromhex(sys.argv[1]))
    try:
        handler = make_handler(Home(path), HandlerSpec(cls))
        program: ExecCommand = handler.exec_command(job, command, terminal=terminal)
        if not terminal:
            os.write(1, b"\0")  # What came before is the login's own chatter.
        os.chdir(program.cwd)
        os.execvpe(program.words[0], list(program.words), program.environment)
    except OSError as problem:
        _refuse(f"Could not start {' '.join(command[:1])!r}: {problem.strerror}.")
    except Error as problem:
        _refuse(str(problem))
