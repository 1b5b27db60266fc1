"""A second computer of the same user: another state folder and directory, and no project."""

import os
import shutil

import pytest
from support import User, kill_watcher, write


class Computer(User):
    """It has the first one's targets as they are now, with `name` for the one called `of`."""

    def __init__(self, first_home, of, name="there", **variables):
        self.folder = first_home.parent / f"computer-{os.urandom(3).hex()}"
        self.home = self.folder / "home"
        self.target = name
        config = (first_home / "config.toml").read_text()
        write(self.home / "config.toml", config.replace(f"[targets.{of}]", f"[targets.{name}]"))
        super().__init__(
            cwd=self.folder, env={**os.environ, "FARSIDE_HOME": str(self.home), **variables}
        )

    def find(self):
        """What `ls --on` lists, by id."""
        return {job["id"]: job for job in self.json("ls", "--on", self.target)}

    def evaluate(self, expression):
        return self.run("-c", f"import farside; print({expression})").stdout.strip()

    def sleep(self):
        """Look at nothing until the next command, like a laptop whose lid is closed."""
        kill_watcher(self.home)

    def close(self):
        self.sleep()
        shutil.rmtree(self.home, ignore_errors=True)  # Its agent deletes its own socket meanwhile.


@pytest.fixture
def second(home):
    """`second("k8s")` is a new `Computer` that knows this target by another name."""
    computers = []

    def make(of, **variables):
        computers.append(Computer(home, of, **variables))
        return computers[-1]

    yield make
    for computer in computers:
        computer.close()
