"""A model of one machine with two users, whose agents decide with the real `Admission`.

The model keeps its own books, and calls `Admission` in the order that the agent's queue does.
"""

import itertools
import json
import math
from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    precondition,
    rule,
    run_state_machine_as_test,
)

from farside import Resources
from farside.node.agent.allocation import Need, Others, Pool, Reservation
from farside.node.agent.host_claims import _heard, _told
from farside.node.agent.scheduler import Admission
from farside.node.gpus import Gpu

GIB = 2**30
CARDS = tuple(Gpu(f"GPU-{n}", "nvidia", m, 24 * GIB) for n, m in enumerate(["L4", "L4", "A10"]))
POOL = Pool(4, 8 * GIB, (0, 1, 2, 3), CARDS, shared=True)
USERS = ("ada", "bob")
MOST_RUNNING = 8


def need(cpus=1, memory=None, gpus=None, part=0, priority=0, parallel=None):
    """`part` is the GiB of a card that it shares."""
    made = Need(Resources(cpus, memory, gpus or int(part > 0)), POOL, priority=priority)
    group = parallel and f"{made.resources} by {parallel}"
    return made._replace(group=group, parallel=parallel, gpu_memory=part * GIB, gpu_share=part > 0)


NEEDS = st.builds(
    need,
    st.sampled_from([1, 1, 0.5, 2, 3, 4, "1..2", None]),
    st.sampled_from([None, 3, 8]),
    st.sampled_from([None, None, 1, 2, "L4", ["A10", "L4:2"], "all"]),
    st.sampled_from([0, 0, 0, 8, 20]),
    st.sampled_from([0, 0, 0, 1]),
    st.sampled_from([None, None, None, 2]),
)
SMALL = st.sampled_from([need(), need(memory=3), need(gpus=1), need(part=8)])
SOME = "ada", need()
ONE = st.integers(0, MOST_RUNNING - 1)


@dataclass
class Job:
    id: str
    user: str
    need: Need
    holding: Reservation | None = None

    @property
    def cards(self):
        return set(self.holding.share.gpus)

    @property
    def whole(self):
        """Whether it asks for whole CPUs and no more. Other jobs may share cores."""
        asked = self.need.resources
        return asked.cpus in (1, 2, 3, 4) and asked.cpu_limit == asked.cpus


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.agents = {user: Admission() for user in USERS}
        self.published = {user: [] for user in USERS}
        self.waiting, self.running, self.kept = {}, {}, {}
        self.taken = set()  # Cards that a program outside farside uses.
        self.clock = itertools.count(1)

    @property
    def lenders(self):
        """Every parent waits for its children."""
        return {job.need.parent for job in (self.waiting | self.running).values()} - {None}

    @property
    def working(self):
        return [job for job in self.running.values() if job.id not in self.lenders]

    def arrive(self, user, need):
        job = Job(str(next(self.clock)), user, need)
        self.waiting[job.id] = job
        self.agents[user].add(job.id, int(job.id), need)
        self.settle()
        return job

    def end(self, job, keep_warm=False):
        if keep_warm:
            self.agents[job.user].keep(job.id)
            self.kept[job.id] = job
        assert self.agents[job.user].remove(job.id)
        del self.running[job.id]
        self.settle(job.user)

    def settle(self, first="ada"):
        """The agents take turns until neither has anything new to say."""
        for _ in range(20):
            before = len(self.running), dict(self.published)
            for user in sorted(USERS, key=first.__ne__):
                self.take_turn(user)
            if before == (len(self.running), self.published):
                return
        pytest.fail("The agents never agree.")

    def take_turn(self, user):
        agent, (other,), lenders = self.agents[user], set(USERS) - {user}, self.lenders
        if not (agent.has_waiting or self.published[user]):
            return
        lenders = {id for id in lenders if self.running[id].user == user}
        claims = [job.holding for job in (self.running | self.kept).values() if job.user == other]
        heard = (
            [_heard(json.loads(json.dumps(_told(each))), other) for each in told]
            for told in (claims, self.published[other])
        )
        agent.learn(Others(*heard), list(self.taken))
        while choice := agent.choose(lenders):
            job, share = self.waiting[choice[0]], choice[1]
            self.check(job, share)
            del self.waiting[job.id]
            job.holding, self.running[job.id] = (
                agent.hold(job.id, int(job.id), job.need, share),
                job,
            )
            for id in agent.displaced_by(job.id):
                agent.give_up(id)
                del self.kept[id]
        self.published[user] = agent.contenders(lenders)

    def check(self, job, share):
        """Only a child may have what a waiting parent holds, and only its owner a kept place."""
        held = self.working if job.need.parent else list(self.running.values())
        held += [each for each in self.kept.values() if each.user != job.user]
        needs = [job.need, *(each.need for each in held)]
        asked = job.need.resources
        assert sum(each.cpus for each in needs) <= POOL.cpus
        assert not asked.memory or sum(n.resources.memory or 0 for n in needs) <= POOL.memory
        assert len(share.cores) == math.ceil(asked.cpu_limit or POOL.cpus)
        if job.whole:
            assert not {*share.cores} & {n for h in held if h.whole for n in h.holding.share.cores}
        assert not self.taken & {*share.gpus}
        assert bool(share.gpus) == bool(asked.gpus)
        assert not asked.gpus or any(
            len({*share.gpus}) == (ask.count or len(CARDS))
            and all(ask.model in ("", card.model) for card in share.gpus)
            for ask in asked.gpus
        )
        for card in share.gpus:
            if users := [each.need for each in held if card in each.cards]:
                assert all(each.gpu_share for each in (job.need, *users))
                assert sum(each.gpu_memory for each in (job.need, *users)) <= card.memory
        if job.need.parallel:
            peers = (each.need.group for each in self.running.values() if each.user == job.user)
            assert list(peers).count(job.need.group) < job.need.parallel

    @rule(user=st.sampled_from(USERS), needs=st.lists(NEEDS | SMALL, min_size=1, max_size=3))
    def submit(self, user, needs):
        for each in needs:
            self.arrive(user, each)

    @precondition(lambda self: any(job.user == "ada" for job in self.running.values()))
    @rule(which=ONE, need=NEEDS | SMALL)
    def submit_a_child(self, which, need):
        """Only one user's: nothing is lent between users, so their parents can block each other."""
        parents = [id for id, job in self.running.items() if job.user == "ada"]
        parent = parents[which % len(parents)]
        self.arrive("ada", need._replace(parent=parent, group=None, parallel=None))

    @precondition(lambda self: self.working)
    @rule(which=ONE, keep_warm=st.booleans(), again=st.booleans())
    def finish(self, which, keep_warm, again):
        self.end(job := self.working[which % len(self.working)], keep_warm)
        if again:
            self.arrive(job.user, job.need._replace(parent=None))

    @precondition(lambda self: self.waiting)
    @rule(which=ONE)
    def cancel(self, which):
        job = self.waiting.pop(list(self.waiting)[which % len(self.waiting)])
        assert not self.agents[job.user].remove(job.id)
        self.settle()

    @rule(card=st.sampled_from(CARDS))
    def a_stranger_comes_or_goes(self, card):
        """Not on a card that jobs hold or share, where it could not be told from them."""
        sharing = (job for job in self.kept.values() if job.need.gpu_share)
        if not any(card in job.cards for job in (*self.running.values(), *sharing)):
            self.taken ^= {card}
            self.settle()

    @precondition(lambda self: self.kept)
    @rule()
    def kept_places_run_out(self):
        while self.kept:
            id, job = self.kept.popitem()
            self.agents[job.user].give_up(id)
        self.settle()

    @precondition(lambda self: self.waiting)
    @rule(user=st.sampled_from(USERS), small=SMALL, keep_warm=st.booleans())
    def stream(self, user, small, keep_warm):
        """All who wait must start, though small jobs keep coming."""
        owed, stream = set(self.waiting), []
        # A user may hold a place against others by keeping it warm, but not against their own.
        keep_warm &= all(job.user == user for job in self.waiting.values())
        self.taken.clear()
        self.kept_places_run_out()
        # Each waits for the jobs ahead of it, and for one round of those that passed it.
        for _ in range(2 * MOST_RUNNING * (len(owed) + 1)):
            if not owed & self.waiting.keys():
                return
            while len(stream := [job for job in stream if job.id in self.waiting]) < 2:
                stream.append(self.arrive(user, small))
            assert self.working, "deadlock"
            first = self.working[0]
            self.end(first, keep_warm and (first.user, first.need) == (user, small))
        pytest.fail(f"starved: {[self.waiting[id] for id in owed & self.waiting.keys()]}")

    def teardown(self):
        self.taken.clear()
        self.kept_places_run_out()
        while self.working:
            self.end(self.working[0])
        assert not self.waiting, "deadlock"


@pytest.mark.slow
def test_nothing_is_given_twice_and_no_job_starves():
    run_state_machine_as_test(Machine, settings=settings(max_examples=60, stateful_step_count=20))


@pytest.mark.parametrize("owner", USERS)
def test_a_child_passes_a_job_that_waits_for_its_parent(owner):
    machine = Machine()
    old, large, parent = (machine.arrive(*job) for job in [SOME, (owner, need(4)), SOME])
    machine.end(old)
    child = machine.arrive("ada", need()._replace(parent=parent.id))
    assert (list(machine.running), list(machine.waiting)) == ([parent.id, child.id], [large.id])


def test_other_users_make_way_for_a_child():
    machine = Machine()
    parent, _ = machine.arrive(*SOME), machine.arrive("bob", need())
    child = machine.arrive("ada", need(4)._replace(parent=parent.id))
    machine.stream("bob", need(), keep_warm=False)
    assert child.id in machine.running


def test_a_kept_place_passes_other_users_but_not_its_owners_earlier_job():
    machine, warm = Machine(), need(gpus=2)
    first, _ = machine.arrive("ada", warm), machine.arrive("bob", warm)
    machine.end(first, keep_warm=True)
    assert machine.arrive("ada", warm).cards == first.cards
    machine = Machine()
    *_, large = (machine.arrive("ada", each) for each in (need(), need(), need(4)))
    machine.stream("ada", need(), keep_warm=True)
    assert large.id in machine.running


def test_a_kept_place_does_not_bring_back_a_core_or_card_that_has_been_taken():
    machine = Machine()
    machine.end(first := machine.arrive("ada", need(gpus=1)), keep_warm=True)
    other = machine.arrive("ada", need(2))
    machine.taken |= first.cards
    second = machine.arrive("ada", need(gpus=1))
    assert not {*second.holding.share.cores} & {*other.holding.share.cores}
    assert not second.cards & first.cards
