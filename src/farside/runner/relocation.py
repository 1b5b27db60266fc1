"""Points a function's paths into the project at the job's copy, where that lies elsewhere."""

from __future__ import annotations

import json
import linecache
import os
from functools import cache
from typing import Any

from farside.runner.files import within


@cache
def _move() -> tuple[str, list[str]]:
    """What to put before a path, and the folders for which that holds."""
    prefix, *tops = json.loads(os.environ.get("FARSIDE_COPY") or '[""]')
    return prefix, tops


def relocated(path: str) -> str:
    prefix, tops = _move()
    inside = any(within(path, top) for top in tops) and not within(path, prefix)
    # The folder may hold more than the project, as a home does, and that may be here too.
    ours = inside and (os.path.lexists(prefix + path) or not os.path.exists(path))
    return prefix + path if ours else path


def relocated_path(*parts: str) -> os.PathLike[str]:
    from pathlib import Path

    return Path(relocated(os.path.join(*parts or ["."])))


def is_moved() -> bool:
    return bool(_move()[0])


def relocate_globals(main: dict[str, Any]) -> None:
    """`__file__`, and what a script worked out from it. Tracebacks still find the script's text."""
    if isinstance(script := main.get("__file__"), str) and relocated(script) != script:
        linecache.cache[script] = (0, None, linecache.getlines(relocated(script)), script)
    main.update({name: relocated(text) for name, text in main.items() if type(text) is str})
