"""The payload of a function: its pickles, and what its code says about a warm start."""

from __future__ import annotations

import functools
import opcode
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from farside.client.payload import Arguments, Batch, Payload
from farside.client.placement import this_python
from farside.model.errors import SpecError
from farside.model.limits import check_pickles
from farside.model.record import Call
from farside.model.spec import JobSpec
from farside.node.function.fork_safety import IMPORT_TIME_VARIABLES, fork_safe, named_by
from farside.pack.name_scan import words_of
from farside.pack.project import find_project
from farside.pack.snapshot import CodeReferences, PackedCode
from farside.state.files import within
from farside.state.job_folder import ARGUMENTS, FUNCTION

if TYPE_CHECKING:
    from farside.node.function.pickling import Pickler

Holders = Iterable[tuple[str, object]]


def _plain(function: Any) -> Any:
    """The function or class behind partials, methods, decorators and callable objects."""
    if isinstance(function, functools.partial):
        return _plain(function.func)
    for link in ("__func__", "__wrapped__"):
        if link in dir(function):
            return _plain(getattr(function, link))
    return function if isinstance(getattr(function, "__qualname__", None), str) else type(function)


def title_of(function: Any) -> str:
    return str(_plain(function).__name__).strip("<>")


def _pickle(value: object, holders: Callable[[], Holders]) -> Pickler:
    from farside.node.function.pickling import dump_for_job

    try:
        return dump_for_job(value)
    except Exception as problem:
        from farside.node.function.unpicklable import culprit

        holder = culprit(holders()) or "part of the call"
        raise SpecError(
            f"The job cannot be sent: {holder} cannot be pickled ({problem}). "
            "Create that object inside the function instead."
        ) from None


def _argument_holders(function: object, calls: list[Arguments]) -> Holders:
    from farside.node.function.unpicklable import arguments

    return (holder for args, kwargs in calls for holder in arguments(function, args, kwargs))


def _texts(code: CodeType) -> str:
    groups = (c if isinstance(c, (tuple, frozenset)) else [c] for c in code.co_consts)
    return " ".join(text for group in groups for text in group if isinstance(text, str))


def _sets_variables(code: CodeType) -> bool:
    names = set(code.co_names)
    stores = opcode.opmap["STORE_SUBSCR"] in code.co_code[::2] or names & {"setdefault", "update"}
    return "putenv" in names or ("environ" in names and bool(stores))


def _imports(code: CodeType) -> Iterator[tuple[str, bool]]:
    """The modules that some code imports, and whether it counts on having each."""
    if opcode.opmap["IMPORT_NAME"] in code.co_code[::2]:
        import dis

        wary = {"ImportError", "ModuleNotFoundError", "platform"} & set(code.co_names)
        source = ""
        for step in dis.get_instructions(code):
            source = step.argval if step.opname == "IMPORT_NAME" else source
            if step.opname in ("IMPORT_NAME", "IMPORT_FROM"):
                yield source + f".{step.argval}" * (step.opname == "IMPORT_FROM"), not wary
    if {"import_module", "__import__"} & set(code.co_names):
        yield from ((word, False) for word in _texts(code).split() if word[0] != ".")


def _refuse_generator(function: Callable[..., Any], title: str) -> None:
    import inspect

    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise SpecError(
            f"{title} is a generator, and a job gives one value. Submit a function that returns "
            "a list of its items, or `map` over what it loops over."
        )


def _check_trial(trial: Any, title: str, *, is_copied: bool) -> None:
    """Refuse a trial of Optuna's whose study would not hear what the job suggests."""
    storage = getattr(trial.storage, "_backend", trial.storage)  # Behind a cache, or a journal.
    kind = type(storage).__name__
    is_in_a_file = "File" in kind or str(getattr(storage, "url", "")).startswith("sqlite")
    if kind == "InMemoryStorage" or (is_in_a_file and is_copied):
        raise SpecError(
            "The job would get a copy of Optuna's trial, and the study would never learn its "
            "parameters. Suggest them here, and pass the values: `study.optimize(lambda trial: "
            f'{title}.run(trial.suggest_float("lr", 1e-5, 1e-1)))`. Or use `farside.sweep`.'
        )


def _logging() -> dict[str, Any] | None:
    if "logging" not in sys.modules:
        return None
    from farside.node.function.loggers import describe

    return describe()


def _import_path(cwd: str, python_path: str) -> list[str]:
    """Return `sys.path`, with the job's own PYTHONPATH where Python would put that."""
    path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    given = [os.path.normpath(os.path.join(cwd, e)) for e in python_path.split(os.pathsep) if e]
    return [*path[:1], *given, *path[1:]]


def _within_project(python_path: str, cwd: str) -> str:
    """A PYTHONPATH less its full paths outside the project, which are the target's own."""
    root = find_project(cwd) or cwd
    entries = python_path.split(os.pathsep)
    return os.pathsep.join(
        each for each in entries if not os.path.isabs(each) or within(each, root)
    )


def function_payload(
    function: Callable[..., Any], batch: Batch, cwd: str, python_path: str
) -> Payload:
    """`python_path` is the PYTHONPATH that the job's options set, or empty."""
    from farside.client.script.state import script_state
    from farside.node.function.pickling import code_within

    plain, title = _plain(function), title_of(function)
    _refuse_generator(function, title)
    sent = _pickle(function, lambda: [(f"the callable `{title}`", function)])
    code, modules, shared, own = set(sent.code), set(sent.modules), sent.pickle_file.chunks(), []
    trials = list(sent.trials)
    for calls in batch:
        pickler = _pickle(calls, functools.partial(_argument_holders, function, calls))
        code.update(pickler.code)
        modules |= pickler.modules
        trials += pickler.trials
        own.append({ARGUMENTS: pickler.pickle_file.chunks()})
        check_pickles(sum(memoryview(chunk).nbytes for chunk in (*shared, *own[-1][ARGUMENTS])))
    if isinstance(plain, FunctionType):
        code.add(plain.__code__)
    code = {inner for outer in code for inner in code_within(outer)}
    named = [name for each in code for name, _ in _imports(each)]
    state = script_state(plain, [*modules, *named])
    if state.early or state.late:
        sent = _pickle(state.around(function), list)
        shared = sent.pickle_file.chunks()
        code |= {inner for outer in sent.code for inner in code_within(outer)}
        modules |= sent.modules | state.modules
    names = words_of(" ".join([*modules, *(name for each in code for name in each.co_names)]))
    texts = " ".join(map(_texts, code))
    configures = any(map(_sets_variables, code)) and re.search(IMPORT_TIME_VARIABLES, texts)
    path = _import_path(cwd, python_path)
    full_name = f"{getattr(plain, '__module__', '')}.{plain.__qualname__}"
    # Lambdas all have one name, so they are told apart by what they mention.
    mentions = plain.__code__.co_names if plain.__name__ == "<lambda>" else ()

    imported = {
        **{name: sure for each in code for name, sure in _imports(each)},
        **dict.fromkeys(modules, True),
    }

    def call(frozen: PackedCode, spec: JobSpec) -> Call:
        for trial in trials:
            _check_trial(trial, title, is_copied=frozen.code.copied)
        own = any(module.partition(".")[0] in frozen.modules for module in spec.named_preloads)
        # A project's own numpy.py or secrets.py must win over what a library would have loaded.
        shadows = fork_safe(frozen.modules) or frozen.modules & sys.stdlib_module_names
        cold = configures or frozen.configures_libraries or shadows
        return Call(
            title=full_name,
            python=this_python(),
            path=path,
            argv=list(sys.argv),
            library_path=None if own else [entry for entry in path if entry not in frozen.folders],
            imports=named_by(names),
            warm_key=None if cold else " ".join([frozen.code.root, full_name, *mentions]),
            modules=sorted(imported),
            logging=_logging(),
        )

    quoted = sorted({each.co_filename for each in code})
    sent_from = path
    if python_path:
        sent_from = _import_path(cwd, _within_project(python_path, cwd))
    references = CodeReferences(
        [*sent_from, cwd], sent_from, names | words_of(texts), imported, quoted=quoted
    )
    return Payload(
        title, references, [None] * len(batch), own, {FUNCTION: shared}, call, state.notes
    )
