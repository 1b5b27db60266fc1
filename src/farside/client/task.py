"""`Task`: a function or a command, with the options that it will run with.

A job that imports a decorated function imports this too, so the rest of the client loads on use.
"""

from __future__ import annotations

import functools
import itertools
import os
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar, Union, overload

from farside.model import limits
from farside.model.errors import SpecError
from farside.model.spec import Options, merge_options, parse_options

if sys.version_info >= (3, 10):
    from typing import ParamSpec
else:  # A target's own Python may be 3.9, and still import a decorated function.
    ParamSpec = TypeVar

if TYPE_CHECKING:
    from farside.client.cache.submit import CachedSubmit
    from farside.client.group import Group
    from farside.client.handle import Handle
    from farside.client.job import Job
    from farside.client.payload import Arguments, Batch, Payload
    from farside.client.placement import Placement
    from farside.client.plan import Plan
    from farside.client.submission import Submission

    Jobs = Union[Job[Any], Group[Any], list[Job[Any]], tuple[Job[Any], ...], dict[Any, Job[Any]]]

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
T = TypeVar("T")


def check_positive(name: str, value: int | None) -> None:
    """Refuse an argument that is given and is not a whole number of at least one."""
    if value is not None and (not isinstance(value, int) or value < 1):
        raise SpecError(f"{name}: {value!r} must be a whole number, one or more.")


def _calls(iterables: Iterable[Iterable[Any]], chunksize: int) -> list[Arguments]:
    """The arguments of each call of a `map`. Too many are refused, even if they are endless."""
    most = min(limits.JOBS * chunksize, limits.CALLS)
    taken = list(itertools.islice(zip(*iterables), most + 1))
    if len(taken) > most:
        raise SpecError(
            f"A map makes at most {limits.JOBS:,} jobs and {limits.CALLS:,} calls. Raise "
            "`chunksize`, so that calls of a function share a job, or map over a part at a time."
        )
    return [(args, {}) for args in taken]


class Task(Generic[P, R]):
    """A function or a command, with its options. It cannot be changed.

    Calling it runs the plain function, here and now; its methods make jobs of it.

    >>> power = farside.task(pow, cpus=1)
    >>> power(2, 3)  # A plain call.
    8
    >>> power.options(memory="1G").run(2, 4)  # A job.
    16
    >>> list(power.map([2, 3], [2, 2]))  # A job for each pair.
    [4, 9]
    """

    _work: Callable[P, R] | tuple[str, ...]
    _options: Options

    def __init__(self, work: Callable[P, R] | tuple[str, ...], options: Options) -> None:
        attributes = vars(self)  # Since `__setattr__` refuses.
        attributes["_work"] = work
        attributes["_options"] = options
        if callable(work):  # Take its name and docstring, as `functools.wraps` would.
            for name in functools.WRAPPER_ASSIGNMENTS:
                if hasattr(work, name):
                    attributes[name] = getattr(work, name)
            attributes["__wrapped__"] = work

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("A Task cannot be changed; options() returns a new one.")

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if callable(self._work):
            return self._work(*args, **kwargs)
        import subprocess

        from farside.client.command_payload import with_arguments

        words = with_arguments(self._work, args, kwargs)
        return subprocess.run(words, check=True).returncode  # type: ignore[return-value]

    def options(self, **options: Any) -> Task[P, R]:
        """A new task with these options over the old.

        Mappings such as `env` merge, and `None` takes an option back to its default. Raises
        `SpecError` for a wrong option.
        """
        return Task(self._work, merge_options(self._options, parse_options(options)))

    # No type can say "these parameters, or jobs that return them". So a call is not checked
    # further if one of its first two arguments is a job, or has jobs.
    @overload
    def run(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def run(self, first: Jobs, /, *args: Any, **kwargs: Any) -> R: ...
    @overload
    def run(self, first: Any, second: Jobs, /, *args: Any, **kwargs: Any) -> R: ...
    def run(self, /, *args: Any, **kwargs: Any) -> R:
        """Run as a job, stream its output, and return its value. Ctrl-C cancels it.

        It fetches the job's outputs and prints a receipt. Raises what `Task.submit` and
        `Job.result` raise.
        """
        handle = self._start((args, kwargs), watched=True)
        # Only now, so that these load while the job starts.
        from farside.client import attach, console, results

        ending = attach.attach(handle, console.Relay(tracebacks=False))
        value: R = results.value_of(results.outcomes(handle, ending))
        return value

    @overload
    def submit(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]: ...
    @overload
    def submit(self, first: Jobs, /, *args: Any, **kwargs: Any) -> Job[R]: ...
    @overload
    def submit(self, first: Any, second: Jobs, /, *args: Any, **kwargs: Any) -> Job[R]: ...
    def submit(self, /, *args: Any, **kwargs: Any) -> Job[R]:
        """Queue a job that outlives this process, and return it at once.

        The job waits for each `Job` or `Group` among the arguments, and is given its value.

        Raises `SpecError` for a wrong option or an argument that cannot be pickled, `Unsatisfiable`
        if the target could never run the job, and `TargetError` if the target cannot be used.
        """
        handle = self._start((args, kwargs))
        from farside.client.job import Job

        return Job(handle)

    def plan(self, /, *args: P.args, **kwargs: P.kwargs) -> Plan:
        """What `submit` would create, and its price. Nothing is created or packed.

        It checks the options against the target, and raises what `Task.submit` raises.
        """
        from farside.client.placement import Placement

        batch: Batch = [[(args, kwargs)]]
        placement = Placement(self._options)
        submission, payload = self._pack(placement, batch, prepare=False)
        plan = submission.plan(payload)
        if cached := self._cached(batch):
            plan._cache = cached.foresee(plan._record)
        return plan

    def map(
        self,
        *iterables: Iterable[Any],
        parallel: int | None = None,
        chunksize: int = 1,
        return_exceptions: bool = False,
    ) -> Group[R]:
        """Queue a call for each item, like the built-in `map`; iterate the group for the results.

        A job makes `chunksize` calls, and gets one CPU unless `cpus` says otherwise. At most
        `parallel` jobs run at once. With `return_exceptions`, a failed call yields its exception
        instead of raising it.

        Raises what `Task.submit` raises. If any argument cannot be pickled, nothing starts.
        """
        check_positive("parallel", parallel)
        check_positive("chunksize", chunksize)
        if not iterables:
            raise SpecError("map needs something to map over, such as map([0.1, 0.01]).")
        if chunksize > 1 and not callable(self._work):
            raise SpecError("chunksize: only calls of a function can share a job.")
        calls = _calls(iterables, chunksize)
        return self._map(calls, parallel, chunksize, return_exceptions=return_exceptions)

    def _map(
        self,
        calls: list[Arguments],
        parallel: int | None,
        chunksize: int = 1,
        *,
        return_exceptions: bool = False,
    ) -> Group[R]:
        """Submit some calls as a group."""
        batch = [calls[start : start + chunksize] for start in range(0, len(calls), chunksize)]
        if cached := self._cached(batch):
            from farside.client.group_start import start_cached_group

            return start_cached_group(
                cached, self._pack, parallel=parallel, return_exceptions=return_exceptions
            )
        from farside.client.placement import place_and_submit

        def start(placement: Placement) -> Group[R]:
            submission, payload = self._pack(placement, batch)
            from farside.client.group_start import start_group

            return start_group(
                submission,
                payload,
                work=self._work,
                batch=batch,
                parallel=parallel,
                return_exceptions=return_exceptions,
            )

        return place_and_submit(self._options, start, many=True)

    def _cached(self, batch: Batch) -> CachedSubmit | None:
        """The submit of some jobs through the cache, if they have that option."""
        from farside.client.targets import may_be_cached

        if not (batch and may_be_cached(self._options)):
            return None
        from farside.client.cache.submit import CachedSubmit

        return CachedSubmit(self._work, self._options, batch)

    def _pack(
        self, placement: Placement, batch: Batch, *, prepare: bool = True
    ) -> tuple[Submission, Payload]:
        """The payload of some jobs, and the submission that can store and start them."""
        if prepare:  # First, so that the target gets ready while the rest loads and packs.
            placement.prepare(function=callable(self._work))
        from farside.client.submission import Submission

        if callable(self._work):
            from farside.client.function_payload import function_payload

            python_path = placement.variables.get("PYTHONPATH", "")
            payload = function_payload(
                self._work, batch, placement.cwd, python_path, placement.home
            )
        else:
            from farside.client.command_payload import command_payload

            environment = {**placement.environment, **placement.spec.env}
            payload = command_payload(self._work, batch, placement.cwd, environment)
        if payload.upstream:  # Only pickling finds them.
            placement = placement.with_values(job for own in payload.upstream for job in own)
        return Submission(placement), payload

    def _start(
        self,
        *calls: Arguments,
        watched: bool = False,
        group: str | None = None,
        parallel: int | None = None,
    ) -> Handle:
        """Submit some calls as one job. It is `watched` if the caller stays attached to it."""
        if cached := self._cached([list(calls)]):
            return cached.start(self._pack, group=group, parallel=parallel, watched=watched)[0]
        from farside.client.placement import place_and_submit

        def start(placement: Placement) -> Handle:
            submission, payload = self._pack(placement, [list(calls)])
            drafts = submission.drafts(payload, group, parallel)
            (handle,) = submission.start(drafts, watched=watched)
            return handle

        return place_and_submit(self._options, start, many=group is not None)

    @overload
    def __get__(self, instance: None, owner: type) -> Task[P, R]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Task[..., R]: ...
    def __get__(self, instance: object, owner: type | None = None) -> Task[..., R]:
        """Bind a decorated method to its instance, like a plain one."""
        if instance is None or not isinstance(self._work, types.FunctionType):
            return self
        return Task(functools.partial(self._work, instance), self._options)

    def __reduce__(self) -> str | tuple[object, ...]:
        """Pickle it by name, like a plain function, if its name leads to it."""
        from farside.node.function.pickling import found_by_name

        if found_by_name(self) is self:
            name: str = vars(self)["__qualname__"]
            return name
        return self._by_value()

    def _by_value(self) -> tuple[object, ...]:
        """How to pickle it by value. `node/function/pickling.py` looks for this method too."""
        return Task, (self._work, self._options)

    def __repr__(self) -> str:
        from farside.client.function_payload import title_of

        work = title_of(self._work) if callable(self._work) else repr(list(self._work))
        options = "".join(f" {name}={value!r}" for name, value in self._options.items())
        return f"<farside.Task {work}{options}>"


@overload
def task(function: Callable[P, T], /, **options: Any) -> Task[P, T]: ...
@overload
def task(**options: Any) -> Callable[[Callable[P, T]], Task[P, T]]: ...
def task(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a `Task` of any callable, directly or as a decorator.

    The keywords are the options of a job, in docs/reference/options.md. Raises `SpecError` for a
    wrong one.

    >>> @farside.task(cpus=1, memory="1G")
    ... def square(x):
    ...     return x * x
    >>> square.run(3)
    9
    """
    parsed = parse_options(options)

    def make(function: Callable[..., Any]) -> Task[..., Any]:
        if isinstance(function, Task):
            return Task(function._work, merge_options(function._options, parsed))
        if isinstance(function, functools.partial) and isinstance(function.func, Task):
            inner = function.func
            work = inner._work if callable(inner._work) else inner  # A command is not callable.
            bound = functools.partial(work, *function.args, **function.keywords)
            return Task(bound, merge_options(inner._options, parsed))
        if not callable(function):
            raise SpecError(
                f"task needs a callable, not {function!r}; for a program, use command()."
            )
        return Task(function, parsed)

    return make if function is None else make(function)


def command(
    words: str | Sequence[str | os.PathLike[str] | float], /, **options: Any
) -> Task[..., int]:
    """Make a `Task` of a list of words, run as it is, or of one string, run by `sh -c`.

    Arguments to `run`, `submit` and `map` become further words, or a notebook's parameters. A
    string has them as `$1` and on. A script's #SBATCH lines give the options that are not set here.

    The job's result is 0, and any other exit status raises `JobFailed`. Raises `SpecError` for a
    wrong word or option.

    >>> job = farside.command(["echo", "hello"], cpus=1).submit("world")
    >>> job.result()
    0
    >>> list(job.logs())
    ['hello world']
    """
    from farside.client.command_payload import batch_scripts_in, command_words

    work = command_words(words)
    parsed: Options = parse_options(options)
    cwd = os.path.expanduser(parsed.get("workdir") or ".")
    if scripts := batch_scripts_in(work, cwd):
        from farside.client.batch_script import with_directives

        work, parsed = with_directives(work, parsed, scripts, cwd)
    return Task(work, parsed)
