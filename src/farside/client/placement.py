"""Chooses a target for some options, and checks them against it and against this process."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from farside.backends import registry
from farside.backends.api import Backend, Machine, Offer
from farside.client.targets import Target, current_home, find_targets, needing_room
from farside.model.attachments import JOB_PREFIX, RESUMED_INPUT, is_remote, job_reference
from farside.model.debug_log import debug
from farside.model.errors import Error, Shortage, SpecError, TargetError, Unsatisfiable
from farside.model.gpu_split import equal_shares
from farside.model.limits import check_arguments
from farside.model.notification import Recipients
from farside.model.resources import Resources
from farside.model.spec import JobSpec, Options, merge_options, names_dockerfile, spec_of
from farside.model.status import State
from farside.node.runner.launch import outer_environment
from farside.pack.project import find_project
from farside.state.files import within
from farside.state.gc_lock import submitting
from farside.state.home import Home

if TYPE_CHECKING:
    from farside.client.handle import Handle

T = TypeVar("T")


def this_python() -> list[str]:
    """The command that starts an interpreter like this one."""
    return [sys.executable, *subprocess._args_from_interpreter_flags()]  # type: ignore[attr-defined]


def working_directory(spec: JobSpec) -> str:
    if not os.path.isdir(cwd := os.path.realpath(os.path.expanduser(spec.workdir or "."))):
        raise SpecError(f"workdir: there is no folder {cwd}; create it first.")
    return cwd


def settle_paths(options: Options, cwd: str) -> dict[str, Any]:
    """The options with their paths in full. Relative ones start from the job's directory."""

    def full(path: str) -> str:
        return os.path.normpath(os.path.join(cwd, os.path.expanduser(path)))

    def existing(option: str, path: str) -> str:
        if not os.path.exists(full(path)):
            raise SpecError(f"{option}: there is no file or folder {full(path)}.")
        return full(path)

    settled, spec = dict(options), spec_of(options)
    if spec.image and names_dockerfile(spec.image):
        settled["image"] = os.path.realpath(existing("image", spec.image))
    if spec.env_file:
        settled["env_file"] = tuple(map(full, spec.env_file))
    if spec.mounts:  # Their `~` is the target's.
        settled["mounts"] = {
            target: source if source.startswith(("/", "~")) or "://" in source else full(source)
            for target, source in spec.mounts.items()
        }
    if spec.inputs:
        root = find_project(cwd) or cwd
        for name in (name for name in spec.inputs if not within(full(name), root)):
            raise SpecError(f"inputs: {name!r} lies outside {root}; name it, as in data={name}.")
        settled["inputs"] = {
            name: source
            if is_remote(source) or job_reference(source)
            else existing("inputs", source)
            for name, source in spec.inputs.items()
        }
    return settled


class _Choice(NamedTuple):
    target: Target
    backend: Backend[Any]
    options: Options
    offers: list[Offer[Any]]

    @property
    def is_free(self) -> bool:
        """Whether the job could start now. A target that cannot tell is taken at its word."""
        resources = spec_of({**self.options, **self.offers[0].options}).resources
        machines = [machine for machine in self.backend.machines() if not machine.problem]
        return not machines or any(_has_room(machine, resources) for machine in machines)

    def noting(self, notes: list[str]) -> _Choice:
        return self._replace(offers=[replace(o, notes=(*notes, *o.notes)) for o in self.offers])


def _has_room(machine: Machine, resources: Resources) -> bool:
    """A figure of zero is one that the target does not limit."""
    free = [model for model, user in machine.gpus if not user]
    cards = (
        sum(ask.matches("nvidia amd", model) or model == "GPU" for model in free)
        >= (ask.count or len(machine.gpus) or 1)
        for ask in resources.gpus
    )
    return (
        (not machine.cpus or machine.free_cpus >= (resources.cpus or 1))
        and (not machine.memory or machine.free_memory >= (resources.memory or 0))
        and (not resources.gpus or any(cards))
    )


def _offers(backend: Backend[Any], spec: JobSpec) -> list[Offer[Any]]:
    if spec.total_gpus and (spec.nodes or any(ask.count != 1 for ask in spec.resources.gpus)):
        raise SpecError(
            "total_gpus: it settles the nodes and the GPUs of each; leave out `nodes`, and give "
            "`gpus` only a model."
        )
    if spec.processes == "gpu" and not (spec.total_gpus or spec.resources.gpus):
        raise SpecError("processes: one for each GPU needs `gpus` or `total_gpus`.")
    if not spec.total_gpus or backend.capabilities.splits_gpus:
        return backend.offers(spec)
    refusals = []
    for share in equal_shares(spec):
        try:
            offers = backend.offers(replace(spec, **share))
            return [replace(offer, options={**offer.options, **share}) for offer in offers]
        except Unsatisfiable as refusal:
            refusals.append(refusal)
    raise Unsatisfiable(
        f"total_gpus: {spec.total_gpus} cannot be had in equal shares. On one node: {refusals[0]}"
        + f" With one GPU on each: {refusals[-1]}" * (len(refusals) > 1)
    )


def _check_plug_in_settings(spec: JobSpec) -> None:
    """Refuse a setting that no kind of target would ever read."""
    for name in spec.settings:
        kind = name.partition(".")[0]
        if kind in registry.BUILT_IN_SCHEMES:
            raise SpecError(
                f"settings: this is for plug-ins, and {kind} is built in. Set {name!r} in the "
                "target, or in the option for its kind, such as `slurm` or `kubernetes`."
            )
        if kind not in registry.plug_in_schemes():
            raise SpecError(f"settings: no plug-in has the kind {kind!r}; install it, or check it.")


def _choose(home: Home, base: Options, options: Options, targets: list[Target]) -> _Choice:
    """The first of the user's own targets with room now; else the cheapest that is rented; else
    the first on which the job could ever fit. One that does not answer is passed over."""
    refusals, busy, rented, silent = [], [], [], list[str]()
    kind: type[Error] = Unsatisfiable
    backends = {target.name: target.backend(home) for target in targets}
    for target in sorted(targets, key=lambda target: backends[target.name].capabilities.rents):
        backend, merged = backends[target.name], merge_options(base, target.defaults, options)
        _check_plug_in_settings(spec_of(merged))
        merged = settle_paths(merged, working_directory(spec_of(merged)))
        try:
            debug(f"asking {target.name} for offers")
            choice = _Choice(target, backend, merged, _offers(backend, spec_of(merged)))
            if backend.capabilities.rents:
                rented.append(choice)
            elif len(targets) == 1 or choice.is_free:
                return choice.noting(silent)
            else:
                busy.append(choice)
        except (Unsatisfiable, TargetError) as refusal:
            debug(f"{target.name} makes no offer: {refusal}")
            if isinstance(refusal, TargetError):
                kind = type(refusal)
                silent.append(f"{target.name} was passed over: {refusal}")
            refusals.append(f"{target.name}: {refusal}" if len(targets) > 1 else str(refusal))
    for choice in (*sorted(rented, key=lambda choice: choice.offers[0].price), *busy):
        return choice.noting(silent)
    raise kind(" ".join(refusals))


def placed(options: Options, submit: Callable[[Placement], T], *, many: bool) -> T:
    """Submit, moving on to the next target for as long as one has no machine to give."""
    with needing_room(home := current_home()), submitting(home):
        return _placed(options, submit, many)


def _placed(options: Options, submit: Callable[[Placement], T], many: bool) -> T:
    at, tried = Placement(options, many=many), []
    while True:
        try:
            return submit(at)
        except Shortage as shortage:
            tried.append(at.target.name)
            if len(tried) == len(find_targets(options.get("on"))):
                raise
            try:
                at = Placement(options, many=many, without=tried)
            except Error as refusal:
                raise Shortage(f"{tried[-1]}: {shortage} {refusal}", "all") from None
            from farside.client.console import say

            say(f"{tried[-1]} has no machine to give; trying {at.target.name}")


def _fetched_input(job: Handle, path: str) -> str:
    """Bring `job:JOB/PATH` to this machine, and return where it is."""
    from farside.client.download import copy_as_input
    from farside.node.staging.inputs.jobs import cache_entry
    from farside.state.build_once import once

    top = once(cache_entry(job.home, job.id, path), partial(copy_as_input, job, path))
    return os.path.normpath(f"{top}/{path}")


def _fetched_archive(job: Handle) -> str:
    from farside.client.download import copy_as_archive
    from farside.state.build_once import once

    return once(f"{job.home.path}/inputs/job-{job.id}.archive", partial(copy_as_archive, job))


class Placement:
    """Creates nothing. A job that is one of `many` gets one CPU unless it says otherwise.

    A `target` stands in for those that `on` names.
    """

    def __init__(
        self,
        options: Options,
        home: Home | None = None,
        *,
        many: bool = False,
        without: Collection[str] = (),
        target: Target | None = None,
    ) -> None:
        self.home = home or current_home()
        base = {"cpus": 1} if many else {}
        named = [target] if target else find_targets(options.get("on"))
        targets = [each for each in named if each.name not in without]
        self.target, self.backend, merged, self.offers = _choose(self.home, base, options, targets)
        self.offer = self.offers[0]
        debug(f"choosing {self.target.name}: {self.offer.place}")
        merged = {**merged, **self.offer.options}
        self.options: dict[str, Any] = {
            n: value for n, value in merged.items() if value is not None
        }
        if "after" in self.options or "inputs" in self.options:
            self._name_jobs_by_id()
        if "resume_from" in self.options:
            self._find_files_to_resume()
        self.exported = outer_environment()
        if "FARSIDE_HOME" in self.exported:  # A relative one must survive `workdir`.
            self.exported["FARSIDE_HOME"] = self.home.path
        self.environment = {**self.exported, **self._read_env_files()}
        self.credentials = self._take_credentials()
        self.environment.update(self.credentials)
        self.spec = spec_of(self.options)
        self._check_secrets()
        self.recipients = self._take_recipients() if self.spec.notify else None
        self.cwd = working_directory(self.spec)

    def _name_jobs_by_id(self) -> None:
        """A job whose outputs are an input must succeed first."""
        from farside.client.job import find_source

        inputs = dict(self.options.get("inputs", {}))
        sources = {name: job for name, source in inputs.items() if (job := job_reference(source))}
        references = [*self.options.pop("after", ()), *(job for job, _ in sources.values())]
        handles = {each: find_source(self.home, each) for each in references}
        for handle in handles.values():  # Of several machines, take the one that has them.
            beside = [offer for offer in self.offers if self._is_beside(handle, offer)]
            self.offers = beside or self.offers
        self.offer = self.offers[0]
        near = [h.id for h in handles.values() if self._is_beside(h, self.offer)]
        unshared = {handles[job].id for job, _ in sources.values() if not self.offer.shares_outputs}
        near = [id for id in near if id not in unshared]
        for handle in (handle for handle in handles.values() if handle.id not in near):
            if (status := handle.status()).state != State.SUCCEEDED:
                apart = "has no `store`" if self.options.get("nodes", 1) == 1 else "is on one node"
                where = apart if handle.id in unshared else "is on another target"
                raise SpecError(
                    f"Job {handle.id} {where}, so it must have succeeded before this one is "
                    f"submitted; its state is {status.headline}."
                )
        for name, (reference, path) in sources.items():
            handle = handles[reference]
            if handle.id in near:
                inputs[name] = f"{JOB_PREFIX}{handle.id}/{path}".rstrip("/")
            else:
                inputs[name] = _fetched_input(handle, path)
        self.options.update(
            {n: v for n, v in (("inputs", inputs), ("after", [*dict.fromkeys(near)])) if v}
        )

    def _find_files_to_resume(self) -> None:
        """Those that the job's target cannot reach come through this machine, as an input."""
        from farside.client.download import view_of
        from farside.client.job import find_source

        handle = find_source(self.home, self.options["resume_from"])
        if not (status := handle.status()).state.final:
            raise SpecError(
                f"Job {handle.id} is still {status.state}; it can be resumed once it ends."
            )
        if not (view_of(handle, everything=False).everything() or view_of(handle).everything()):
            raise SpecError(
                f"Job {handle.id} has no checkpoint or other file of its own to resume from; "
                "run it again without that."
            )
        self.options["resume_from"] = handle.id
        beside = [o for o in self.offers if self._is_beside(handle, o) and o.shares_outputs]
        if beside:
            self.offers, self.offer = beside, beside[0]
        else:
            inputs = self.options.get("inputs", {})
            self.options["inputs"] = {**inputs, RESUMED_INPUT: _fetched_archive(handle)}

    def url_of(self, offer: Offer[Any]) -> str:
        return offer.url or self.target.url

    def _is_beside(self, job: Handle, offer: Offer[Any]) -> bool:
        return job.backend.queue == Target("", self.url_of(offer)).backend(self.home).queue

    def _read_env_files(self) -> dict[str, str]:
        """Their variables join the `secrets`, unless `env` has them."""
        variables, given = dict[str, str](), self.options.get("env", {})
        for path in self.options.get("env_file", ()):
            from farside.config.env_file import read_env_file

            variables |= {n: value for n, value in read_env_file(path).items() if n not in given}
            check_arguments({**given, **variables})
            names = [*self.options.get("secrets", ()), *variables]
            self.options["secrets"] = tuple(n for n in dict.fromkeys(names) if n not in given)
        return variables

    def _take_credentials(self) -> dict[str, str]:
        """Move the credentials in `env`, which is stored, to `secrets`, and return them."""
        if not (given := self.options.get("env")):
            return {}
        from farside.model.credentials import is_credential

        found = {name: value for name, value in given.items() if is_credential(name, value)}
        if found:
            self.options["env"] = {n: value for n, value in given.items() if n not in found}
            names = [*self.options.get("secrets", ()), *found]
            self.options["secrets"] = tuple(dict.fromkeys(names))
        return found

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that the job's options set."""
        return {**{name: self.environment[name] for name in self.spec.secrets}, **self.spec.env}

    def _check_secrets(self) -> None:
        for name in self.spec.secrets:
            if name in self.spec.env:
                raise SpecError(
                    f"secrets: {name} is also in `env`, which is stored; drop it there."
                )
            if name not in self.environment:
                raise SpecError(
                    f"secrets: {name} is not set here; export it before you submit. "
                    "A job's secrets, and any credential in its `env`, are not stored with it."
                )

    def _take_recipients(self) -> Recipients:
        """A variable that holds a URL is kept from the job, unless that is among its `secrets`."""
        from farside.client.notify_urls import find_recipients

        found = find_recipients(self.spec.notify, self.environment)
        for name in set(self.spec.notify) - set(self.spec.secrets):
            if "://" in self.environment.get(name, ""):
                del self.environment[name]
                self.exported.pop(name, None)
        return found

    def prepare(self, *, function: bool) -> None:
        self.backend.prepare(self.spec, this_python() if function else None, self.environment)
