"""What a job is to run, checked and made ready to store: a command, or calls of a function."""

from __future__ import annotations

import functools
import opcode
import os
import re
import subprocess
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from farside.model.errors import SpecError
from farside.model.record import Call
from farside.pack.needs import words_of
from farside.pack.snapshot import Frozen
from farside.runner.folder import ARGUMENTS, FUNCTION
from farside.runner.launch import outer_environment
from farside.runner.libraries import SETTINGS, named_by
from farside.stores.jobs import Chunks

if TYPE_CHECKING:
    from farside.runner.pickling import Pickler

Arguments = tuple[Sequence[Any], Mapping[str, Any]]


@dataclass
class Payload:
    """A batch of jobs. `path`, `words` and `scripts` tell `freeze` what code they may need."""

    name: str
    path: list[str]
    words: set[str]
    scripts: list[str] = field(default_factory=list)
    shared: dict[str, Chunks] = field(default_factory=dict)  # Files that every job has.
    own: list[dict[str, Chunks]] = field(default_factory=list)  # Each job's files.
    commands: Sequence[Sequence[str] | None] = ()
    call: Callable[[Frozen | None], Call | None] = lambda _: None


def command_words(command: object) -> tuple[str, ...]:
    """A command as its program's arguments. A string goes to `sh -c`, a `.py` file to Python."""
    if isinstance(command, str):
        command = ["sh", "-c", command] if command.strip() else []
    elif isinstance(command, os.PathLike):
        command = [command]
    if not isinstance(command, (list, tuple)) or not command or not str(command[0]):
        raise SpecError("command: give a list of words, or one string for the shell.")
    words = tuple(map(_word, command))
    if words[0].endswith(".py") and not ("/" in words[0] and os.access(words[0], os.X_OK)):
        # As a tool in an environment of its own, farside's Python lacks the user's packages.
        tool = any(
            os.path.exists(f"{sys.prefix}/{m}") for m in ("pipx_metadata.json", "uv-receipt.toml")
        )
        return ("python3" if tool else sys.executable, *words)
    return words


def _word(value: object) -> str:
    if isinstance(value, (bytes, os.PathLike)):
        value = os.fsdecode(value)
    if not isinstance(value, (str, int, float)) or "\0" in str(value):
        raise SpecError(f"command: {value!r} must be a path, a number, or text without NUL.")
    return str(value)


def with_arguments(
    command: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[str]:
    if kwargs:
        raise SpecError("A command takes further words only by position, such as '--lr', 0.1.")
    for_shell = args and len(command) == 3 and tuple(command[:2]) == ("sh", "-c")
    return [*command, *["sh"] * bool(for_shell), *map(_word, args)]  # After the script comes $0.


def of_command(command: Sequence[str], batch: list[list[Arguments]], cwd: str) -> Payload:
    commands = [with_arguments(command, *calls[0]) for calls in batch]
    given = list(dict.fromkeys(word for words in commands for word in words))
    scripts, text = [], " ".join(given)
    for name in dict.fromkeys([*given, *re.findall(r"[^\s'\";&|()]+", text)]):
        if name.endswith((".py", ".sh")) and os.path.isfile(path := os.path.join(cwd, name)):
            folder, base = os.path.split(path)
            scripts.append(os.path.join(os.path.realpath(folder), base))
    folders = [os.path.dirname(os.path.realpath(script)) for script in scripts]
    inherited = filter(None, outer_environment().get("PYTHONPATH", "").split(os.pathsep))
    first = (
        command[2].split()[0] if tuple(command[:2]) == ("sh", "-c") and command[2:] else command[0]
    )
    name = os.path.basename(scripts[0] if scripts else first)
    return Payload(
        name, [*folders, cwd, *inherited], words_of(text), scripts, {}, [{}] * len(batch), commands
    )


def _plain_function(function: Any) -> Any:
    """The function behind partials, methods, decorators and callable objects."""
    for _ in range(20):
        inner = function.func if isinstance(function, functools.partial) else None
        inner = (
            inner or getattr(function, "__func__", None) or getattr(function, "__wrapped__", None)
        )
        if inner is None:
            break
        function = inner
    return function if hasattr(function, "__qualname__") else type(function)


def title_of(function: Any) -> str:
    return str(_plain_function(function).__name__).strip("<>")


def _pickle(value: object, holders: Callable[[], Iterable[tuple[str, object]]]) -> Pickler:
    from farside.runner.pickling import dump_for_job

    try:
        return dump_for_job(value)
    except Exception as problem:
        from farside.runner.blame import culprit

        holder = culprit(holders()) or "part of the call"
        raise SpecError(
            f"The job cannot be sent: {holder} cannot be pickled ({problem}). "
            "Create that object inside the function instead."
        ) from None


def _nested(code: types.CodeType) -> Iterable[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _texts(code: types.CodeType) -> str:
    groups = (c if isinstance(c, (tuple, frozenset)) else [c] for c in code.co_consts)
    return " ".join(text for group in groups for text in group if isinstance(text, str))


def _sets_variables(code: types.CodeType) -> bool:
    stores = opcode.opmap["STORE_SUBSCR"] in code.co_code[::2]
    names = set(code.co_names)
    return "putenv" in names or (
        "environ" in names and (stores or bool(names & {"setdefault", "update"}))
    )


def of_function(function: Callable[..., Any], batch: list[list[Arguments]]) -> Payload:
    def argument_holders(calls: list[Arguments]) -> Iterable[tuple[str, object]]:
        from farside.runner.blame import arguments

        return (holder for args, kwargs in calls for holder in arguments(function, args, kwargs))

    plain, title = _plain_function(function), title_of(function)
    sent = _pickle(function, lambda: [(f"the callable `{title}`", function)])
    code, modules, own = set(sent.code), set(sent.modules), []
    for calls in batch:
        pickler = _pickle(calls, functools.partial(argument_holders, calls))
        code.update(pickler.code)
        modules |= pickler.modules
        own.append({ARGUMENTS: pickler.parcel.chunks()})
    if isinstance(plain, types.FunctionType):
        code.update(_nested(plain.__code__))
    names = words_of(" ".join([*modules, *(name for each in code for name in each.co_names)]))
    texts = " ".join(map(_texts, code))
    configures = any(map(_sets_variables, code)) and re.search(SETTINGS, texts)
    # Lambdas all have one name, so theirs includes what they mention.
    mentions = (
        sorted(plain.__code__.co_names) if getattr(plain, "__name__", "") == "<lambda>" else []
    )
    habit = " ".join([str(plain.__module__), plain.__qualname__, *mentions])
    path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]

    def call(frozen: Frozen | None) -> Call:
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        cold = configures or not frozen or frozen.configures_libraries
        return Call(
            title=f"{plain.__module__}.{plain.__qualname__}",
            python=[sys.executable, *flags],
            path=path,
            argv=list(sys.argv),
            library_path=[entry for entry in path if frozen and entry not in frozen.folders],
            imports=[
                m for m in named_by(names) if frozen and m.partition(".")[0] not in frozen.modules
            ],
            habit=None if cold or not frozen else f"{frozen.code.root} {habit}",
        )

    shared = {FUNCTION: sent.parcel.chunks()}
    return Payload(title, path, names | words_of(texts), [], shared, own, [None] * len(batch), call)
