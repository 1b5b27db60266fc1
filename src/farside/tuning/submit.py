"""`sweep`: checks a search, packs its code once, and submits its driver."""

from __future__ import annotations

import inspect
import math
import random
import urllib.parse
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from farside.client.placement import Placement
from farside.client.targets import Target, current_home, find_targets
from farside.client.task import Task, positive, task
from farside.model.attachments import is_remote, job_of
from farside.model.errors import SpecError, missing_extra, suggest
from farside.model.record import Record
from farside.model.spec import (
    OPTIONS,
    Options,
    merge_options,
    names_dockerfile,
    parse_options,
    unknown_option,
)
from farside.state.files import json_line, read_bytes, read_json
from farside.state.gc_lock import submitting
from farside.state.job_folder import FUNCTION, PATTERN, PATTERN_FUNCTION
from farside.tuning.driver import drive
from farside.tuning.driver_site import DriverSite, far_post
from farside.tuning.ledger import DRIVER, MAXIMIZE, MINIMIZE
from farside.tuning.scoring import Scored, number
from farside.tuning.searches import SEARCHES, Search
from farside.tuning.space import Space, Span, checked_space
from farside.tuning.sweep import Sweep
from farside.tuning.trial_template import TrialTemplate

_USUAL_TRIALS = 20
_OF_A_DRIVER = {
    "cpus": "0.1..1",
    "memory": "256M..1G",
    "retries": 10,
    "retry_on": ["signal", "preempted", "lost"],
    "preload": False,
}
_OF_THE_WHOLE = [name for name in OPTIONS if name.startswith("notify")]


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
    parallel: int = 4,
    resource: tuple[str, float] | None = None,
    eta: int = 3,
    prune: str | None = None,
    goal: float | None = None,
    max_failures: float | None = None,
    driver: str | Mapping[str, Any] = "local",
    **options: Any,
) -> Sweep:
    """Search `space` for the best parameters of a function or a `Task`. See docs/sweeps.md.

    It returns once the driver is queued. `options` are each trial's, but `budget`, `name` and
    `notify` are the whole sweep's.
    """
    for name in options.keys() - OPTIONS.keys():
        raise unknown_option(name, *sweep.__kwdefaults__ or ())
    made, checked = task(work, **options), checked_space(space)
    if not isinstance(metric := minimize or maximize, str) or (minimize and maximize):
        raise SpecError("Name the metric, such as loss, in one of `minimize` and `maximize`.")
    for name, count in (("trials", trials), ("parallel", parallel or 0)):
        positive(name, count)
    spans = any(isinstance(each, Span) for each in checked.values())
    kind = search or ("hyperband" if resource else "tpe" if spans or trials else "grid")
    _check_kind(kind, checked, resource, eta)
    _check_stopping(kind, prune, goal, max_failures)
    if seed is not None and not isinstance(seed, int):
        raise SpecError(f"seed: {seed!r} must be a whole number.")
    _check_signature(made, [*checked, *(resource or ())[:1]])
    plan = Search(
        space=checked,
        metric=metric,
        minimize=bool(minimize),
        kind=kind,
        trials=trials or (_USUAL_TRIALS if kind in ("random", "tpe") else None),
        seed=random.SystemRandom().getrandbits(32) if seed is None else seed,
        parallel=parallel,
        resource=resource and (resource[0], resource[1]),
        eta=eta,
        prune=bool(prune),
        goal=goal,
        max_failures=max_failures,
    )
    if not isinstance(driver, (str, Mapping)):
        raise SpecError("driver: give 'local', 'target', or the options of its job in a dict.")
    asked = parse_options({"on": driver} if isinstance(driver, str) else driver)
    with submitting(current_home()):
        return _submit(made, plan, asked)


def _check_kind(kind: str, space: Space, resource: Any, eta: object) -> None:
    if kind not in SEARCHES:
        raise SpecError(f"search: there is no {kind!r}. {suggest(kind, SEARCHES)}")
    for name, values in space.items() if kind == "grid" else ():
        if isinstance(values, Span) and values.kind != "integers":
            raise SpecError(f"{name}: a grid cannot try all of {values}; list values, or use tpe.")
    if kind != "hyperband":
        if resource:
            raise SpecError(f"resource: only hyperband hands one out, and the search is {kind}.")
        return
    name, most = resource if isinstance(resource, (tuple, list)) and len(resource) == 2 else ("", 0)
    if not (isinstance(name, str) and isinstance(most, (int, float)) and 1 <= most < math.inf):
        raise SpecError(
            "resource: hyperband needs a parameter's name and the most that one trial may have of "
            "it, 1 or more, such as ('epochs', 81)."
        )
    if name in space:
        raise SpecError(f"resource: hyperband sets {name} itself; take it out of the parameters.")
    if not isinstance(eta, int) or eta < 2:
        raise SpecError(f"eta: {eta!r} must be a whole number, two or more.")


def _check_stopping(kind: str, prune: object, goal: object, max_failures: object) -> None:
    if prune not in (None, "median"):
        raise SpecError(f"prune: {prune!r} is not a rule; the only one is 'median'.")
    if prune and kind == "hyperband":
        raise SpecError("prune: hyperband drops poor trials by itself; leave this out.")
    if goal is not None and not (isinstance(goal, (int, float)) and math.isfinite(goal)):
        raise SpecError(f"goal: {goal!r} must be a value of the metric, such as 0.99.")
    if max_failures is not None and ((share := number(max_failures)) is None or not 0 <= share < 1):
        raise SpecError(f"max_failures: {max_failures!r} must be a share below 1, such as 0.5.")


def _check_signature(made: Task[..., Any], names: list[str]) -> None:
    """Here, rather than in every trial."""
    try:
        if callable(made._work):
            inspect.signature(made._work, follow_wrapped=False).bind(**dict.fromkeys(names))
    except ValueError:  # It is compiled, and does not say.
        pass
    except TypeError as problem:
        raise SpecError(
            f"The function cannot be called with {', '.join(names)}: {problem}. "
            "Fix other arguments with functools.partial, or as parameters with one value."
        ) from None


def _submit(made: Task[..., Any], search: Search, asked: Options) -> Sweep:
    from farside.client.job import Job

    options = {**made._options, **dict.fromkeys(_OF_THE_WHOLE)}
    at = Placement(options, many=True)
    post, own = _driver_at(at, asked)
    work = Scored(made._work, search.metric) if callable(made._work) else made._work
    submission, payload = Task(work, options)._pack(at, [[((), {})]], prepare=post is DriverSite)
    ((trial, files, _),) = submission.drafts(payload)
    if at.offer.price:  # What only a request shows, such as that the budget starts no machine.
        at.backend.plan([trial], at.offer)
    if trial.call:
        trial = replace(trial, call=trial.call._replace(argv=()))  # The driver's record has that.
    carried = () if post is DriverSite else _environment_of(trial, at)
    pattern = TrialTemplate(trial, b"".join(files.get(FUNCTION, ())) or None, carried)
    search = replace(search, budget=at.spec.budget if at.offer.price else None)

    given = merge_options(at.target.defaults, made._options)
    labels = {**at.spec.labels, **DRIVER, MINIMIZE if search.minimize else MAXIMIZE: search.metric}
    named = {"name": at.spec.name or f"{trial.name}-sweep", "workdir": at.cwd, "labels": labels}
    own = merge_options({n: given[n] for n in _OF_THE_WHOLE if n in given}, named, own)
    if at.credentials:  # The trials' records no longer have them.
        own = merge_options(own, {"env": at.credentials})
    seat = Placement(own, at.home)
    if post is not DriverSite:  # Of several hosts, the one that suits the trials.
        seat.offers = [offer for offer in seat.offers if offer.url == at.offer.url] or seat.offers
        seat.offer = seat.offers[0]
    arguments = search, pattern, _target_of(at, post), post
    submission, payload = Task(drive, own)._pack(seat, [[(arguments, {})]])
    ((record, files, links),) = submission.drafts(payload)
    if record.code.copied == trial.code.copied:  # So the trials' code goes where the driver does.
        code = record.code._replace(root=trial.code.root, snapshot=trial.code.snapshot)
        record = replace(record, code=code)
    files = {**files, PATTERN: [json_line(trial.to_json())]}
    if pattern.function and post is not DriverSite:  # For the trials that are put on record here.
        files[PATTERN_FUNCTION] = [pattern.function]
    return Sweep(Job(submission.start([(record, files, links)])[0]))


def _environment_of(trial: Record, at: Placement) -> list[bytes]:
    if not (digest := trial.code.environment):
        return []
    wheels = read_json(f"{at.home.blobs}/{digest}")["wheels"].values()
    return [read_bytes(f"{at.home.blobs}/{each}") for each in (digest, *wheels)]


def _target_of(at: Placement, post: type[DriverSite]) -> Target:
    """As it is configured now, and as the driver can use it."""
    target = at.target._replace(defaults={})
    if post is DriverSite:
        return target
    given = {**dict(urllib.parse.parse_qsl(target.url.partition("?")[2])), **target.settings}
    settings = {name: v for name, v in given.items() if name not in ("kubeconfig", "registry")}
    return target._replace(settings=settings, registry=None)


def _without_defaults(target: Target) -> Options:
    """They are meant for work, such as a GPU is."""
    return dict.fromkeys(name for name in target.defaults if name not in _OF_THE_WHOLE)


def _driver_at(at: Placement, asked: Options) -> tuple[type[DriverSite], Options]:
    """Its kind of post, and its options."""
    spec, (on, *others) = at.spec, asked.get("on") or ("local",)
    on, scheme = at.target.name if on == "target" else on, at.target.url.partition(":")[0]
    if others or on not in ("local", at.target.name):
        raise SpecError(f"driver: it runs on local, or on its trials' target, {at.target.name}.")
    if on == "local" or not at.offer.destination.far:
        if not find_spec("optuna"):
            raise SpecError(missing_extra("sweeps", "A sweep"))
        plain = _without_defaults(find_targets(("local",))[0])
        return DriverSite, merge_options(
            plain, parse_options(_OF_A_DRIVER), asked, {"on": ("local",)}
        )
    if not (post := far_post(scheme)):
        raise SpecError(
            f"driver: it can run on an ssh or k8s target, and not on {scheme}. Leave it out, "
            "and start the sweep on a machine that stays on, such as a login node."
        )
    sent = {name: source for name, source in spec.inputs.items() if not is_remote(source)}
    lacks = {
        "`after`, `resume_from` or another job's outputs": spec.after
        or spec.resume_from
        or any(map(job_of, sent.values())),
        "a Dockerfile": names_dockerfile(spec.image or ""),
    }
    for what in (what for what in lacks if lacks[what]):
        raise SpecError(f"driver: on {on} it cannot give trials {what}; let it run on local.")
    own: dict[str, Any] = {**_OF_A_DRIVER, "packages": ["optuna"], "secrets": spec.secrets or None}
    own.update(inputs=sent or None, max_project_size=spec.max_project_size, env_file=spec.env_file)
    plain = _without_defaults(at.target)
    own.update(post.needs(at, asked))
    return post, merge_options(plain, parse_options(own), asked, {"on": (on,)})
