"""A disk that is full the first time that each piece of farside's code writes to it."""

import errno
import os
import sys
import traceback

from farside.state import disk_full

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT


def _written_path(event, arguments):
    if event == "open" and arguments[2] & _WRITING:
        return arguments[0]
    if event == "os.mkdir" and not os.path.isdir(arguments[0]):
        return arguments[0]
    if event in ("os.rename", "os.link", "os.symlink"):
        return arguments[1]
    return None


def fail_each_write_once(folder):
    """In this process and its forks, fail the first write below `folder` of each call stack."""
    failed = set()

    def hook(event, arguments):
        if not str(_written_path(event, arguments)).startswith(folder):
            return
        frames = traceback.walk_stack(sys._getframe())
        stack = tuple((frame.f_code, line) for frame, line in frames)
        if stack not in failed:
            failed.add(stack)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    disk_full._SHORTEST_PAUSE = 0
    sys.addaudithook(hook)
