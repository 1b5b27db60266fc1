"""Rounds of faults under a client's load, each followed by the audit."""

import json
import os
import random
import shutil
import subprocess
import threading
import time
import traceback
from collections import Counter
from pathlib import Path

from support import User, wait_for, write

import farside
from campaign import audit
from campaign.audit import Told

EACH_ROUND = 10
HARMFUL = ("runner", "dockerd", "reboot", "slurmctld crash")
UNNOTICED = {"client", "agent", "watcher", "runner"}  # No submit is refused for these.


class Client:
    def __init__(self, python, order):
        self._python, self._order, self._lives = python, order, 0
        self.told = {}
        self._start()

    def _start(self):
        self._lives += 1
        left = [[told.token, told.id] for told in self.told.values() if told.id and not told.seen]
        name = f"{self._order['name']}.{self._lives}"
        order = {**self._order, "name": name, "seed": name, "left": left}
        self._process = User(self._python).start(
            "client.py", json.dumps(order), stderr=subprocess.DEVNULL
        )
        self._listener = threading.Thread(target=self._listen, args=[self._process.stdout])
        self._listener.start()

    def _listen(self, lines):
        with lines:
            for facts in (json.loads(line) for line in lines if line.endswith("\n")):
                self.told.setdefault(facts["token"], Told()).update(facts)

    def kill(self):
        self._process.kill()
        self._process.wait()
        self._listener.join()

    def kill_and_replace(self, chance):
        self.kill()
        self._start()
        return True


class Campaign:
    """`faults` are by name. Each takes a `Random`, and returns false if it found no victim."""

    def __init__(self, name, seed, witness, python, options, faults, running, damaged):
        self._name, self._witness, self._python = f"{name}.{seed}", witness, python
        self._options, self._faults, self._running = options, faults, running
        self._damaged, self._damaged_before = damaged, []
        self.struck, self.endings, self.violations = Counter(), Counter(), []
        write("pyproject.toml", "")
        for file in ("client.py", "work.py"):
            shutil.copy(Path(__file__).with_name(file), ".")

    def run(self, count):
        """A round has the one to three kinds that have struck least, or more in a short run."""
        number = 0
        while (self.struck.total() < count or not self.endings["as due"]) and not self.violations:
            chance, number = random.Random(f"{self._name}.{number}"), number + 1
            names = sorted(
                ["client", *self._faults], key=lambda n: (self.struck[n], chance.random())
            )
            many = min(EACH_ROUND, max(1, count - self.struck.total()))
            kinds = names[: max(chance.randint(1, 3), -(-len(names) * many // count))]
            self._round(f"{self._name}.{number}", chance, kinds, many)

    def row(self):
        kinds = ", ".join(f"{kind} {count}" for kind, count in sorted(self.struck.items()))
        ends = [self.endings[how] for how in ("as due", "failed by a fault", "damaged")]
        return " | ".join(map(str, [self.struck.total(), *ends, len(self.violations), kinds]))

    def _round(self, name, chance, kinds, count):
        order = {"name": name, "options": self._options, "witness": self._witness.server_address}
        client, story = Client(self._python, order), []
        faults = {**self._faults, "client": client.kill_and_replace}
        try:
            wait_for(
                lambda: any(
                    told.id or told.crash or told.refused for told in [*client.told.values()]
                ),
                120,
            )
            for kind in (kinds * count)[:count]:
                time.sleep(chance.random() * 0.7)  # The moment is the point.
                story.append((kind, wait_for(lambda: faults[kind](chance), 120)))  # noqa: B023
                self.struck[kind] += 1
        except AssertionError as problem:
            jobs = [*client.told.values()][-3:], subprocess.getoutput("farside ls")
            raise AssertionError(
                f"Round {name} of {kinds} stood still after {story}\n{jobs}"
            ) from problem
        finally:
            client.kill()
        self._audit(
            list(client.told.values()), [kind for kind, _ in story], f"Round {name}, after {story}"
        )
        print(".", end="", flush=True)

    @property
    def _blob_was_damaged(self):
        return any(name.startswith("blobs/") for name in (*self._damaged, *self._damaged_before))

    def _is_damaged(self, told):
        """A blob of code is found to be damaged by the next jobs that need it, and not again."""
        if any(told.id in name for name in self._damaged):
            return True
        if not self._blob_was_damaged:
            return False
        status = audit.ending_of(told.id)
        return "damaged" in " ".join([status.message, *farside.job(told.id).logs()])

    def _audit(self, jobs, kinds, story):
        harmful = any(kind in HARMFUL for kind in kinds)
        lost = []
        for told in jobs:
            try:
                if told.id and self._is_damaged(told):
                    assert not told.crash, told.crash
                    audit.check_damaged(told)
                    self.endings["damaged"] += 1
                elif told.id:
                    status = audit.check(told, self._witness, harmful, "full disk" in kinds)
                    lost += audit.lost_attempts(told.id, status)
                    self.endings[
                        "failed by a fault" if status.reason in audit.BY_A_FAULT else "as due"
                    ] += 1
                else:
                    assert not told.crash, told.crash
                    excused = "damaged" in (told.refused or "") and self._blob_was_damaged
                    assert not told.refused or excused or {*kinds} - UNNOTICED, told.refused
            except Exception:
                self._note(story, told)
        try:
            if not {*kinds} & {*HARMFUL, "full disk"} - {"runner"}:
                assert len(lost) <= kinds.count("runner"), "\n".join(["Too many were lost:", *lost])
            self._check_the_whole(jobs)
        except Exception:
            self._note(story, Told())
        self._damaged_before, self._damaged[:] = [*self._damaged], []

    def _check_the_whole(self, jobs):
        listed = User().json("ls", "--limit=1000")
        sound = {told.id for told in jobs if told.id and not self._is_damaged(told)}
        assert sound <= {job["id"] for job in listed}, "`ls` leaves jobs out"
        for job in listed:  # Those whose submit was cut off must end too.
            if job["state"] in ("queued", "starting", "running"):
                audit.ending_of(job["id"])
        wait_for(lambda: not self._witness.running and not self._running(), 90)
        for told in jobs:
            audit.check_once(told.token, self._witness)
        ids = [path.parent.name for path in self._folder().glob("*/job.json")]
        if ids and not self.violations:
            User().farside("rm", "--force", *ids)

    def _folder(self):
        return Path(os.environ["FARSIDE_HOME"], "jobs")

    def _note(self, story, told):
        shown = subprocess.getoutput(f"farside show {told.id}") if told.id else self._running()
        self.violations.append(f"{story}\n{told}\n{shown}\n{traceback.format_exc()}")
