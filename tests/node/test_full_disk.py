"""What a job's own process writes for farside, on a disk that is full for a moment.

distributed/test_two_runners.py has the writes of runners and rank launchers.
"""

import os
import shutil
from pathlib import Path

import full_disk
import pytest
from support import write

import farside

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def importable(home):
    shutil.copy(full_disk.__file__, ".")


def test_the_cache_knows_of_a_file_that_was_read_meanwhile():
    @farside.task(cache=True)
    def load(fold):
        import full_disk

        full_disk.fail_each_write_once(os.path.dirname(os.environ["FARSIDE_ATTEMPT_DIR"]))
        return Path(f"fold{fold}.csv").read_text()

    for text in ("old", "newer"):
        write("fold1.csv", text)
        assert load.run(1) == text


def test_a_returned_path_keeps_its_file():
    @farside.task
    def train():
        import full_disk

        full_disk.fail_each_write_once(os.path.dirname(os.environ["FARSIDE_ATTEMPT_DIR"]))
        Path("model").write_text("trained")
        return Path("model")

    model = train.submit()
    model.wait()
    Path("model").write_text("overwritten")
    assert farside.task(Path.read_text).run(model) == "trained"
