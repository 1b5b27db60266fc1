"""A job on several SSH hosts, as its submitter sees it.

It is the job of its first host. Each other host has a part of it, as a job named ID.NODE.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from farside.backends.api import Offer, Presence, Request, SetupResources, Waiting
from farside.backends.host.shared_server import part_id
from farside.backends.rpc.proxy import RemoteBackend
from farside.model import endings
from farside.model.errors import TargetError, Unsatisfiable
from farside.model.gpu_split import gpus_each, unequal_shares
from farside.model.spec import JobSpec
from farside.model.status import State, Status
from farside.model.units import count_of
from farside.node.agent.allocation import Need
from farside.node.runner.launch import Rendezvous, SubmitContext


class Part(NamedTuple):
    offer: Offer
    gpus: Sequence[str]  # Its own value of that option.


def choose(spec: JobSpec, offers: Sequence[Offer]) -> list[Part]:
    """From the offers for one node, which with `total_gpus` has one GPU; the least busy first."""
    if not spec.total_gpus:
        if len(offers) < spec.node_count:
            raise Unsatisfiable(
                f"The job asks for {spec.node_count} nodes, but the target has "
                f"{count_of(len(offers), 'host')} that could be one; list more in its `hosts`, or "
                "use `processes`."
            )
        return [Part(offer, spec.gpus) for offer in offers[: spec.node_count]]
    needs = (Need.of(spec, offer.detail[0]) for offer in offers)
    cards = [max(len(need.eligible(ask)) for ask in need.resources.gpus) for need in needs]
    loads = (offer.waiting + 1 for offer in offers)
    if not (shares := unequal_shares(spec.total_gpus, list(zip(cards, loads)))):
        raise Unsatisfiable(
            f"The job asks for {spec.total_gpus} GPUs in all, but the target's hosts have "
            f"{sum(cards)} that would do. Ask for fewer."
        )
    return [Part(offers[number], gpus_each(spec, count)) for number, count in shares.items()]


class Peers:
    """`hosts` has the job's hosts by name, in the order of their nodes."""

    def __init__(self, hosts: Mapping[str, RemoteBackend]) -> None:
        self._first, *others = hosts.values()
        self._others = list(zip(range(1, len(hosts)), list(hosts)[1:], others))

    def start(
        self, request: Request, submit_context: SubmitContext, setup_resources: SetupResources
    ) -> None:
        first, *others = request.offer.detail
        addresses, token = self._first.call("addresses"), os.urandom(16).hex()
        for (node, _, host), part in zip(self._others, others):
            own = [replace(job, options={**job.options, "gpus": part.gpus}) for job in request.jobs]
            around = submit_context._replace(rendezvous=Rendezvous("", token, node, addresses))
            host.start(request._replace(jobs=own, offer=part.offer), around, setup_resources)
        around = submit_context._replace(rendezvous=Rendezvous("", token))
        self._first.start(request._replace(offer=first.offer), around, setup_resources)

    def explain(self, jobs: Sequence[str]) -> dict[str, Presence]:
        """For jobs whose first host waits for the others. One that waits in vain is ended."""
        found: dict[str, Presence] = {}
        for node, name, host in reversed(self._others) if jobs else ():
            try:
                news = host.call("news", [part_id(job, node) for job in jobs])
            except TargetError as problem:
                news = [str(problem)] * len(jobs)
            for job, said in zip(jobs, news):
                if isinstance(said, str) and said != endings.FOR_OTHER_NODES:
                    found[job] = Waiting(f"Node {node} ({name}): {said}")
                elif isinstance(said, dict):
                    status = Status.from_json(said)
                    status = status if status.state != State.SUCCEEDED else endings.lost("It left.")
                    message = f"Node {node} ({name}) could not take part. {status.message}"
                    self._first.call("abandon", job, replace(status, message=message).to_json())
        return found

    def stop(self, jobs: Sequence[str]) -> None:
        """A part that cannot be told now goes on looking for node 0, until its job is removed."""
        for node, _, host in self._others if jobs else ():
            with contextlib.suppress(TargetError):
                host.stop([part_id(job, node) for job in jobs])

    def release(self, job: str) -> None:
        for node, _, host in self._others:
            host.release(part_id(job, node))
            host.release(job)
