"""The payload of a function: its pickles, and what its code says about a warm start."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from farside.client.bytecode import imports_in, may_use_paths, sets_variables, texts_in
from farside.client.call_arguments import named_arguments
from farside.client.payload import Arguments, Batch, Payload
from farside.client.placement import this_python
from farside.client.upstream import Upstream
from farside.model.errors import SpecError
from farside.model.limits import check_pickles
from farside.model.record import Call, Record
from farside.model.spec import JobSpec
from farside.node.function.fork_safety import IMPORT_TIME_VARIABLES, fork_safe, named_by
from farside.pack.name_scan import words_of
from farside.pack.project import find_project
from farside.pack.snapshot import CodeReferences, PackedCode
from farside.state.files import within
from farside.state.home import Home
from farside.state.job_folder import ARGUMENTS, FUNCTION
from farside.state.job_index import Chunks

if TYPE_CHECKING:
    from farside.client.script.state import ScriptState
    from farside.node.function.pickling import Pickler
    from farside.state.pickle_file import PickleFile
    from farside.state.segments import Namer

# The parts of a value that may hold what cannot be pickled, each after the words that name it.
Holders = Iterable[tuple[str, object]]


def _unwrapped(function: Any) -> Any:
    """The function or class behind partials, methods, decorators and callable objects."""
    if isinstance(function, functools.partial):
        return _unwrapped(function.func)
    for attribute in ("__func__", "__wrapped__"):
        if attribute in dir(function):
            return _unwrapped(getattr(function, attribute))
    has_own_name = isinstance(getattr(function, "__qualname__", None), str)
    return function if has_own_name else type(function)


def title_of(function: Any) -> str:
    """A short name for any callable, which its jobs have unless they are given one."""
    return str(_unwrapped(function).__name__).strip("<>")


# Pickling.


class _PickledCalls(NamedTuple):
    """A function and its jobs' arguments as pickles, and what was found in them."""

    function: PickleFile
    arguments: list[dict[str, Chunks]]  # For each job, their files by name.
    code: set[CodeType]  # All that travels by value, and the function's own.
    modules: set[str]  # Those that loading the pickles imports.
    trials: list[Any]  # Optuna's.
    notes: list[str]
    upstream: list[list[str]]  # For each job, the ids of those among its arguments.
    upstream_modules: set[str]  # Those that loading their values may import.


class _Files:
    """Turns the pickles of one submit into files. Equal segments of them become one file."""

    def __init__(self, home: Home) -> None:
        self._home = home

    @functools.cached_property
    def _namer(self) -> Namer:
        from farside.state.segments import Namer

        return Namer(self._home)

    def of(self, name: str, pickle_file: PickleFile) -> dict[str, Chunks]:
        from farside.state.pickle_file import SHARED_FROM

        if pickle_file.size < SHARED_FROM and len(pickle_file.segments) == 1:
            return {name: pickle_file.chunks()}
        from farside.state.segmented_file import files_of

        return files_of(name, pickle_file, self._namer)


def _dump(value: object, upstream: Upstream, state: ScriptState | None) -> Pickler:
    """Pickle a value, or a function with its script's `state`. A large one is cut into segments."""
    from farside.node.function.pickling import dump_for_job
    from farside.state.pickle_file import SHARED_FROM, TooLarge

    whole = state.around(value) if state else value
    with contextlib.suppress(TooLarge):
        return dump_for_job(whole, upstream.reduce, limit=SHARED_FROM)
    from farside.client.large_values import dump_large

    return dump_large(whole, upstream.reduce, within=value, first=[state.early] if state else [])


def _pickle(
    value: object,
    holders: Callable[[], Holders],
    upstream: Upstream,
    state: ScriptState | None = None,
) -> Pickler:
    """Pickle a value for a job. If that fails, the error names the one of `holders` at fault."""
    try:
        return _dump(value, upstream, state)
    except SpecError:
        raise
    except Exception as problem:
        from farside.node.function.unpicklable import culprit

        holder = culprit(holders()) or "part of the call"
        raise SpecError(
            f"The job cannot be sent: {holder} cannot be pickled ({problem}). "
            "Create that object inside the function instead."
        ) from None


def _argument_holders(function: object, calls: list[Arguments]) -> Holders:
    from farside.node.function.unpicklable import arguments

    for args, kwargs in calls:
        yield from arguments(function, args, kwargs)


def _no_holders() -> Holders:
    return ()


def _with_nested_code(outer: Iterable[CodeType]) -> set[CodeType]:
    from farside.node.function.pickling import code_within

    return {inner for code in outer for inner in code_within(code)}


def _modules_of(jobs: Iterable[Record]) -> set[str]:
    return {module for job in jobs if job.call for module in job.call.modules}


def _pickle_calls(
    function: Callable[..., Any], batch: Batch, title: str, files: _Files
) -> _PickledCalls:
    """Pickle a function once, and the arguments of each job."""
    shared = Upstream.of_function(function)
    pickler = _pickle(function, lambda: [(f"the callable `{title}`", function)], shared)
    pickled_function = pickler.pickle_file
    code = set(pickler.code)
    modules = set(pickler.modules)
    trials = list(pickler.trials)

    pickled_arguments = []
    upstream_jobs = dict(shared.jobs)
    upstream_ids = []
    for calls in batch:
        own = Upstream(calls)
        pickler = _pickle(calls, functools.partial(_argument_holders, function, calls), own)
        upstream_jobs.update(own.jobs)
        upstream_ids.append(list({**shared.jobs, **own.jobs}))
        code.update(pickler.code)
        modules.update(pickler.modules)
        trials += pickler.trials
        check_pickles(pickled_function.size + pickler.pickle_file.size)
        pickled_arguments.append(files.of(ARGUMENTS, pickler.pickle_file))

    plain_function = _unwrapped(function)
    if isinstance(plain_function, FunctionType):  # Its code counts even if it travels by name.
        code.add(plain_function.__code__)
    return _PickledCalls(
        function=pickled_function,
        arguments=pickled_arguments,
        code=_with_nested_code(code),
        modules=modules,
        trials=trials,
        notes=[],
        upstream=upstream_ids if upstream_jobs else [],
        upstream_modules=_modules_of(job.record for job in upstream_jobs.values()),
    )


def _with_script_state(pickled: _PickledCalls, function: Callable[..., Any]) -> _PickledCalls:
    """The same calls, with the function pickled again if its script has set anything up for it."""
    from farside.client.script.state import script_state

    imported_by_code = [found.module for code in pickled.code for found in imports_in(code)]
    state = script_state(_unwrapped(function), [*pickled.modules, *imported_by_code])
    pickled = pickled._replace(notes=state.notes)
    if not (state.early or state.late):
        return pickled
    pickler = _pickle(function, _no_holders, Upstream.of_function(function), state)
    return pickled._replace(
        function=pickler.pickle_file,
        code=pickled.code | _with_nested_code(pickler.code),
        modules=pickled.modules | pickler.modules | state.modules,
    )


# What cannot be a job.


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


# What the job needs of this process.


def _logging_setup() -> dict[str, Any] | None:
    """This process's loggers and handlers, described for the job. None if it has not used any."""
    if "logging" not in sys.modules:
        return None
    from farside.node.function.loggers import describe

    return describe()


def _import_path(cwd: str, python_path: str) -> list[str]:
    """Return `sys.path`, with the job's own PYTHONPATH where Python would put that."""
    path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    entries = [entry for entry in python_path.split(os.pathsep) if entry]
    added = [os.path.normpath(os.path.join(cwd, entry)) for entry in entries]
    return [*path[:1], *added, *path[1:]]


def _within_project(python_path: str, cwd: str) -> str:
    """A PYTHONPATH less its full paths outside the project, which are the target's own."""
    root = find_project(cwd) or cwd
    entries = python_path.split(os.pathsep)
    return os.pathsep.join(
        entry for entry in entries if not os.path.isabs(entry) or within(entry, root)
    )


class _FunctionNeeds:
    """What a function's pickles and code say that its job needs."""

    def __init__(
        self, function: object, pickled: _PickledCalls, cwd: str, python_path: str
    ) -> None:
        self._plain_function = _unwrapped(function)
        self._title = title_of(function)
        self._pickled = pickled
        self._cwd = cwd
        self._python_path = python_path
        self._import_path = _import_path(cwd, python_path)

        names_in_code = [name for code in pickled.code for name in code.co_names]
        self._names = words_of(" ".join([*pickled.modules, *names_in_code]))
        self._texts = " ".join(texts_in(code) for code in pickled.code)
        # For each module that it may import, whether it counts on having that.
        imports = [found for code in pickled.code for found in imports_in(code)]
        required = {*pickled.modules, *(found.module for found in imports if found.is_required)}
        every_module = {*required, *(found.module for found in imports), *pickled.upstream_modules}
        self._modules = {module: module in required for module in sorted(every_module)}

    def references(self) -> CodeReferences:
        """What points to the code that must be packed."""
        sent_path = self._import_path
        if self._python_path:
            sent_path = _import_path(self._cwd, _within_project(self._python_path, self._cwd))
        upstream_words = words_of(" ".join(self._pickled.upstream_modules))
        return CodeReferences(
            path=[*sent_path, self._cwd],
            exported=sent_path,
            words=self._names | words_of(self._texts) | upstream_words,
            modules=self._modules,
            quoted=sorted({code.co_filename for code in self._pickled.code}),
        )

    def call(self, packed: PackedCode, spec: JobSpec) -> Call:
        """The function's part of a job's record, once its code has been packed."""
        for trial in self._pickled.trials:
            _check_trial(trial, self._title, is_copied=packed.code.copied)
        return Call(
            title=self._full_name(),
            python=this_python(),
            path=self._import_path,
            argv=list(sys.argv),
            library_path=self._library_path(packed, spec),
            imports=named_by(self._names),
            warm_key=None if self._must_start_cold(packed) else self._warm_key(packed),
            modules=sorted(self._modules),
            logging=_logging_setup(),
            fixed_paths=() if packed.code.copied else self._fixed_paths(),
        )

    def _fixed_paths(self) -> list[str]:
        function = self._plain_function
        if not (isinstance(function, FunctionType) and may_use_paths(function, seen=set())):
            return []
        from farside.client.fixed_paths import fixed_paths_returned_by

        return fixed_paths_returned_by(function)

    def _full_name(self) -> str:
        function = self._plain_function
        return f"{getattr(function, '__module__', '')}.{function.__qualname__}"

    def _library_path(self, packed: PackedCode, spec: JobSpec) -> list[str] | None:
        """The import path less the project's folders. None if `preload` names the user's code."""
        if any(module.partition(".")[0] in packed.modules for module in spec.named_preloads):
            return None
        return [entry for entry in self._import_path if entry not in packed.folders]

    def _must_start_cold(self, packed: PackedCode) -> bool:
        """Whether the job must import its libraries itself, and not find them loaded."""
        may_set_variables = any(sets_variables(code) for code in self._pickled.code)
        configures_libraries = may_set_variables and re.search(IMPORT_TIME_VARIABLES, self._texts)
        # A project's own numpy.py or secrets.py must win over what a library would have loaded.
        shadows_a_library = fork_safe(packed.modules) or packed.modules & sys.stdlib_module_names
        return bool(configures_libraries or packed.configures_libraries or shadows_a_library)

    def _warm_key(self, packed: PackedCode) -> str:
        """What tells this function from others, to an agent that remembers what each imports."""
        parts = [packed.code.root, self._full_name()]
        if self._plain_function.__name__ == "<lambda>":
            # Lambdas all have one name, so they are told apart by what they mention.
            parts += self._plain_function.__code__.co_names
        return " ".join(parts)


def function_payload(
    function: Callable[..., Any], batch: Batch, cwd: str, python_path: str, home: Home
) -> Payload:
    """The payload of a function's jobs. Raises `SpecError` for what cannot be sent.

    `python_path` is the PYTHONPATH that the job's options set, or empty.
    """
    title = title_of(function)
    _refuse_generator(function, title)
    files = _Files(home)
    pickled = _pickle_calls(function, batch, title, files)
    pickled = _with_script_state(pickled, function)
    needs = _FunctionNeeds(function, pickled, cwd, python_path)
    return Payload(
        name=title,
        references=needs.references(),
        commands=[None] * len(batch),
        arguments=named_arguments(function, batch),
        own_files=pickled.arguments,
        shared_files=files.of(FUNCTION, pickled.function),
        make_call=needs.call,
        notes=pickled.notes,
        upstream=pickled.upstream,
    )
