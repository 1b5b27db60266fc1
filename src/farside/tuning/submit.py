"""`sweep`: checks a search, packs its code once, and submits its driver."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, overload

from farside.client.console import Relay
from farside.client.group import Group
from farside.client.handle import Handle
from farside.client.placement import Placement
from farside.client.submission import Submission
from farside.client.targets import current_home, may_be_cached
from farside.client.task import Task, check_positive, task
from farside.model.errors import SpecError
from farside.model.notebook_params import is_notebook
from farside.model.record import Record
from farside.model.spec import OPTIONS, Options, merge_options, parse_options, unknown_option
from farside.state.cache_index import TRIALS_NOTE, CacheNote
from farside.state.files import json_line, read_bytes, read_json
from farside.state.gc_lock import submitting
from farside.state.home import Home
from farside.state.job_folder import FUNCTION, TEMPLATE_FUNCTION, TRIAL_TEMPLATE, is_segment
from farside.state.job_index import Chunks, new_id
from farside.tuning.checks import (
    check_notebook,
    check_search,
    check_signature,
    check_stopping,
    checked_metric,
)
from farside.tuning.driver import drive
from farside.tuning.driver_plan import NOTIFY_OPTIONS, DriverPlan, plan_driver, target_for_driver
from farside.tuning.grid import check_no_search_options, submit_grid
from farside.tuning.ledger import DRIVER_LABELS, MAXIMIZE, MINIMIZE
from farside.tuning.scoring import Scored
from farside.tuning.searches import Search
from farside.tuning.space import Space, Span, checked_space
from farside.tuning.sweep import Sweep
from farside.tuning.trial_template import TrialTemplate

_DEFAULT_TRIALS = 20  # For the searches that have no end of their own.
_DEFAULT_PARALLEL = 4  # For a search.


@overload
def sweep(
    work: Callable[..., Any], /, space: Mapping[str, Any], *, minimize: str, **options: Any
) -> Sweep: ...
@overload
def sweep(
    work: Callable[..., Any], /, space: Mapping[str, Any], *, maximize: str, **options: Any
) -> Sweep: ...
@overload
def sweep(work: Callable[..., Any], /, space: Mapping[str, Any], **options: Any) -> Group[Any]: ...
def sweep(
    work: Callable[..., Any],
    /,
    space: Mapping[str, Any],
    *,
    minimize: str | None = None,
    maximize: str | None = None,
    search: str | None = None,
    trials: int | None = None,
    seed: int | None = None,
    parallel: int | None = None,
    resource: tuple[str, float] | None = None,
    eta: int = 3,
    prune: str | None = None,
    goal: float | None = None,
    max_failures: float | None = None,
    driver: str | Mapping[str, Any] = "local",
    **options: Any,
) -> Sweep | Group[Any]:
    """Search `space` for the best parameters of a function or a `Task`.

    It returns a `Sweep` once the driver is queued. With no metric it returns a `Group`, with a job
    for each combination of the parameters.

    The keywords are explained in docs/reference/sweeps.md. `options` are each trial's, but
    `budget`, `name` and `notify` are the whole sweep's. Raises `SpecError` for a wrong space or
    keyword, and what `Task.submit` raises.

    >>> def area(width, height):
    ...     return width * height
    >>> farside.sweep(area, {"width": [1, 2], "height": [10]}).results()
    [10, 20]
    """
    for name in options:
        if name not in OPTIONS:
            own_keywords = sweep.__kwdefaults__ or {}
            raise unknown_option(name, *own_keywords)
    trial_task = task(work, **options)
    space = checked_space(space)
    check_positive("parallel", parallel)
    if minimize is None and maximize is None:
        search_options = {
            "search": None if search == "grid" else search,
            "trials": trials,
            "seed": seed,
            "resource": resource,
            "prune": prune,
            "goal": goal,
            "max_failures": max_failures,
            "driver": None if driver == "local" else driver or None,
        }
        check_no_search_options(search_options)
        if callable(trial_task._work):
            check_signature(trial_task._work, [*space])
        return submit_grid(trial_task, space, parallel)

    metric = checked_metric(minimize, maximize)
    check_positive("trials", trials)
    kind = search or _default_search(space, trials, resource)
    check_search(kind, space, resource, eta)
    check_stopping(kind, prune=prune, goal=goal, max_failures=max_failures)
    if seed is not None and not isinstance(seed, int):
        raise SpecError(f"seed: {seed!r} must be a whole number.")
    if callable(trial_task._work):
        keywords = [*space, resource[0]] if resource else [*space]
        check_signature(trial_task._work, keywords)

    if trials is None and kind in ("random", "tpe"):
        trials = _DEFAULT_TRIALS
    if seed is None and may_be_cached(trial_task._options):
        seed = 0  # So that it draws the same trials again.
    elif seed is None:
        seed = random.SystemRandom().getrandbits(32)
    checked_search = Search(
        space=space,
        metric=metric,
        minimize=bool(minimize),
        kind=kind,
        trials=trials,
        seed=seed,
        parallel=parallel or _DEFAULT_PARALLEL,
        resource=(resource[0], resource[1]) if resource else None,
        eta=eta,
        prune=bool(prune),
        goal=goal,
        max_failures=max_failures,
    )
    driver_options = _parse_driver(driver)
    with submitting(current_home()):
        return _submit(trial_task, checked_search, driver_options)


def _default_search(space: Space, trials: int | None, resource: object) -> str:
    if resource:
        return "hyperband"
    has_spans = any(isinstance(values, Span) for values in space.values())
    if has_spans or trials:
        return "tpe"
    return "grid"


def _parse_driver(driver: object) -> Options:
    """`sweep`'s `driver`, as options of the driver's job."""
    if isinstance(driver, str):
        return parse_options({"on": driver})
    if isinstance(driver, Mapping):
        return parse_options(driver)
    raise SpecError("driver: give 'local', 'target', or the options of its job in a dict.")


def _submit(trial_task: Task[..., Any], search: Search, driver_options: Options) -> Sweep:
    """Place and pack one trial, and submit the driver that makes the others from it."""
    from farside.client.job import Job

    trial_options = {**trial_task._options, **dict.fromkeys(NOTIFY_OPTIONS)}
    trial_placement = Placement(trial_options, many=True)
    driver = plan_driver(trial_placement, driver_options)

    work = trial_task._work
    if callable(work):
        work = Scored(work, search.metric)
    elif is_notebook(work):
        check_notebook(work, search.space, search.resource, trial_placement.cwd)
    cache_note = None
    if trial_placement.spec.cache:
        from farside.tuning.trial_cache import template_note

        cache_note = template_note(trial_placement, work, trial_options, search.space)
    template, segments = _pack_trial(Task(work, trial_options), trial_placement, driver)
    if trial_placement.offer.price:  # Elsewhere a budget limits nothing.
        search = replace(search, budget=trial_placement.spec.budget)

    sweep_options = _options_of_whole_sweep(trial_task, trial_placement, template.record, search)
    options = merge_options(sweep_options, driver.options)
    if trial_placement.credentials:  # The trials' records no longer have them.
        options = merge_options(options, {"env": trial_placement.credentials})
    driver = driver._replace(options=options)
    if cache_note:
        template = _with_cache(template, cache_note, search, driver, trial_placement.home)
    return Sweep(Job(_start_driver(driver, search, template, segments, trial_placement)))


def _pack_trial(
    trial_task: Task[..., Any], placement: Placement, driver: DriverPlan
) -> tuple[TrialTemplate, dict[str, Chunks]]:
    """Freeze the trials' code, as that of one job with no parameters. Nothing is queued.

    Also returns the files of their function's segments, which the driver keeps for them.
    """
    no_arguments: tuple[tuple[()], dict[str, Any]] = ((), {})
    submission, payload = trial_task._pack(placement, [[no_arguments]], prepare=driver.is_local)
    if payload.upstream and not driver.is_local:
        raise SpecError("driver: it cannot give trials another job's value; let it run on local.")
    [(record, files, _)] = submission.drafts(payload)
    if placement.offer.price:
        # Raises what only a request shows, such as that the budget starts no machine.
        placement.backend.plan([record], placement.offer)
    if record.call:  # The driver's record has the script's arguments.
        record = replace(record, call=record.call._replace(argv=()))
    blobs = () if driver.is_local else _environment_blobs(record, placement.home)
    function = b"".join(files.get(FUNCTION, ()))
    segments = {name: contents for name, contents in files.items() if is_segment(name)}
    return TrialTemplate(record=record, function=function or None, blobs=blobs), segments


def _with_cache(
    template: TrialTemplate, note: CacheNote, search: Search, driver: DriverPlan, home: Home
) -> TrialTemplate:
    """A template whose trials are looked up in the cache."""
    from farside.tuning.trial_cache import finished_trials

    template = template._replace(cache=note._asdict())
    if not note.digest:
        Relay().say(f"not cached: {note.reason}")
    elif not driver.is_local and not search.resource:  # Hyperband needs its trials' files there.
        return template._replace(finished=finished_trials(home, driver.options["name"], note))
    return template


def _environment_blobs(record: Record, home: Home) -> list[bytes]:
    """The description of a job's environment, and the wheels that it names."""
    environment = record.code.environment
    if not environment:
        return []
    wheels = read_json(f"{home.blobs}/{environment}")["wheels"].values()
    return [read_bytes(f"{home.blobs}/{digest}") for digest in (environment, *wheels)]


def _options_of_whole_sweep(
    trial_task: Task[..., Any], trial_placement: Placement, template: Record, search: Search
) -> Options:
    """The options by which a driver's job stands for its sweep: `notify`, its name and labels."""
    given = merge_options(trial_placement.target.defaults, trial_task._options)
    notify = {name: given[name] for name in NOTIFY_OPTIONS if name in given}
    direction = MINIMIZE if search.minimize else MAXIMIZE
    return {
        **notify,
        "name": trial_placement.spec.name or f"{template.name}-sweep",
        "workdir": trial_placement.cwd,
        "labels": {**trial_placement.spec.labels, **DRIVER_LABELS, direction: search.metric},
    }


def _start_driver(
    driver: DriverPlan,
    search: Search,
    template: TrialTemplate,
    segments: dict[str, Chunks],
    trial_placement: Placement,
) -> Handle:
    """Pack and queue the driver's job, with the template among its files."""
    placement = _place_driver(driver, trial_placement)
    target = target_for_driver(trial_placement.target, driver)
    template = template._replace(first_driver=new_id())
    arguments = (search, template, target, driver.site_class)
    submission, payload = Task(drive, driver.options)._pack(placement, [[(arguments, {})]])
    [(record, files, links)] = submission.drafts(payload, ids=[template.first_driver])

    # The driver stands for the sweep, so it shows the user's function and space and not its own.
    assert record.call is not None
    trial_call = template.record.call
    title = trial_call.title if trial_call else template.record.name
    space = {
        name: repr(values) if isinstance(values, Span) else values
        for name, values in search.space.items()
    }
    record = replace(
        record,
        call=record.call._replace(title=title),
        params=Submission(trial_placement).params(space),
        git=template.record.git,
    )

    trial_code = template.record.code
    if record.code.copied == trial_code.copied:  # So the trials' code goes where the driver does.
        code = record.code._replace(root=trial_code.root, snapshot=trial_code.snapshot)
        record = replace(record, code=code)
    files = {**files, **segments, TRIAL_TEMPLATE: [json_line(template.record.to_json())]}
    if template.cache:
        files[TRIALS_NOTE] = [json_line(template.cache)]
    if template.function and not driver.is_local:  # For the trials that are adopted here.
        files[TEMPLATE_FUNCTION] = [template.function]
    (handle,) = submission.start([(record, files, links)])
    return handle


def _place_driver(driver: DriverPlan, trial_placement: Placement) -> Placement:
    """Place the driver. Of a target's several hosts, it takes the one that suits the trials."""
    placement = Placement(driver.options, trial_placement.home)
    if not driver.is_local:
        trial_url = trial_placement.offer.url
        beside_trials = [offer for offer in placement.offers if offer.url == trial_url]
        placement.offers = beside_trials or placement.offers
        placement.offer = placement.offers[0]
    return placement
