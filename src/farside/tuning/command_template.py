"""Gives a command its parameters."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

_SHELLS = ("sh", "bash", "dash", "zsh")


def _text(value: Any) -> str:
    return json.dumps(value) if isinstance(value, (list, tuple, dict)) else str(value)


def with_params(command: Sequence[str], params: Mapping[str, Any]) -> list[str]:
    """`{lr}` becomes its value, and a parameter that is not named so is added as `--lr VALUE`.

    A shell's script gets the values as arguments, so that it never reads one as code.
    """
    texts = {name: _text(value) for name, value in params.items()}
    pattern = re.compile(rf"(?<!\$)\{{({'|'.join(map(re.escape, texts))})\}}")
    named = {name for word in command for name in pattern.findall(word)}
    flags = [
        word
        for name, text in texts.items()
        if name not in named
        for word in ([f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text])
    ]
    words = [pattern.sub(lambda found: texts[found[1]], word) for word in command]
    at = _script_of(command)
    if at is None:
        return [*words, *flags]
    arguments = words[at + 1 :] or ["sh"]

    def argument(text: str) -> str:
        arguments.append(text)
        return f'"${{{len(arguments) - 1}}}"'

    script = pattern.sub(lambda found: argument(texts[found[1]]), command[at])
    return [*words[:at], " ".join([script.rstrip(), *map(argument, flags)]), *arguments]


def _script_of(command: Sequence[str]) -> int | None:
    """The place of the script in `sh -c SCRIPT`, `env bash -e -lc SCRIPT` and the like."""
    shell = next((n for n, word in enumerate(command) if os.path.basename(word) in _SHELLS), None)
    for at in range(shell + 1, len(command) - 1) if shell is not None else ():
        if re.fullmatch(r"-[a-z]*c[a-z]*", command[at]):
            return at + 1
        if not re.fullmatch(r"[-+].*|pipefail", command[at]):
            break
    return None
