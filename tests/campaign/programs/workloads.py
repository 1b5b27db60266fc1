"""The kinds of work that the client submits.

Each is a method that reports what it means to submit, by token, and then yields every token with
its job. So the audit knows of a job even if the client is killed half way through the submit.
"""

import sys

import work
from reporting import report

import farside

LARGE_ARGUMENT = 1_500_000  # Bytes.


class Workloads:
    """One submit. `name` begins its tokens, and `earlier` has the ids of jobs under way."""

    def __init__(self, name, order, chance, earlier):
        self._name = name
        self._address = order["witness"]
        self._chance = chance
        self._earlier = earlier
        self._nodes_options = order["nodes_options"]
        self._options = {**order["options"], "retries": chance.choice(order["retries"])}
        self._size = chance.choice([1, 5000])
        self.cancel = chance.random() < 0.1

    def _plan(self, part, given=None, **facts):
        """Report a job that is about to be submitted, and return its token."""
        token = f"{self._name}-{part}"
        plan = {"size": self._size, "retries": self._options["retries"], "cancel": self.cancel}
        report(token, given=work.digest(given), **{**plan, **facts})
        return token

    def _ending(self, failure):
        return self._chance.choice([None, None, None, failure])

    def _task(self, **options):
        return farside.task(work.work, **{**self._options, **options})

    def _function(self, after=(), **options):
        ending = self._ending("exception")
        token = self._plan(0, ending=ending, needs=list(after))
        task = self._task(after=list(after), **options)
        yield token, task.submit(token, self._address, ending, self._size)

    def _script(self, python, script):
        ending = self._ending("exit")
        token = self._plan(0, ending=ending, is_command=True)
        words = [python, script, token, self._address, str(ending)]
        yield token, farside.command(words, **self._options).submit()

    def _map(self, given):
        ending = self._ending("exception")
        tokens = [self._plan(part, given, ending=ending) for part in range(2)]
        calls = [(token, self._address, ending, self._size, given) for token in tokens]
        yield from zip(tokens, self._task().map(*zip(*calls)).jobs)

    def function(self):
        return self._function()

    def warm_function(self):
        return self._function(preload=["numpy"])

    def after(self):
        return self._function(after=self._earlier[-1:])

    def command(self):
        return self._script("python3", "work.py")

    def numpy_script(self):
        return self._script(sys.executable, "numpy_work.py")

    def map(self):
        return self._map(given=None)

    def shared_argument(self):
        """A map whose calls have one large argument in common."""
        block = self._chance.randbytes(1000)
        return self._map(given=block * (LARGE_ARGUMENT // len(block)))

    def nodes(self):
        """A job on two nodes. None fails by itself, since that would stop the other half way."""
        token = self._plan(0, nodes=2)
        task = self._task(nodes=2, **self._nodes_options)
        yield token, task.submit(token, self._address, None, self._size)

    def pipeline(self):
        """Two steps, of which the second takes the value of the first."""
        self.cancel = False
        ending = self._ending("exception")
        token = self._plan(0, ending=ending)
        first = self._task().submit(token, self._address, ending, self._size)
        yield token, first
        token = self._plan(1, given=work.result_of(token, self._size), needs=[first.id])
        yield token, self._task().submit(token, self._address, None, self._size, first)

    def cached(self):
        """The same work twice. The second submit must find the first, unless that has failed."""
        self.cancel = False
        token = self._plan(0)
        task = self._task(cache=True)
        first = task.submit(token, self._address, None, self._size)
        yield token, first
        report(token, submitted_again=True)
        again = task.submit(token, self._address, None, self._size)
        report(token, second_id=again.id)

    def grid(self):
        tokens = [self._plan(part) for part in range(2)]
        group = farside.sweep(work.work, self._space(tokens), **self._options)
        yield from zip(tokens, group.jobs)

    def search(self):
        """A sweep with a driver. The audit asks that for the jobs of its trials."""
        self.cancel = False
        tokens = [self._plan(part) for part in range(3)]
        driver = self._plan("driver", trials=tokens)
        search = {"minimize": "loss", "search": "grid", "parallel": 2}
        yield driver, farside.sweep(work.work, self._space(tokens), **search, **self._options).job

    def _space(self, tokens):
        return {"token": tokens, "address": [self._address], "size": [self._size]}
