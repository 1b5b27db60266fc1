"""Nothing that a job does to its inputs reaches the cache, another job or a stored output."""

import os
from pathlib import Path

import pytest
from support import MIB, write

import farside

LARGE = 40 * MIB  # More than is copied for a job.
PREPARE = f"mkdir d; echo good > d/small; head -c {LARGE} /dev/zero > d/large"


@pytest.fixture(params=["local", "docker", "ssh"])
def on(request, home):
    if request.param == "docker":
        request.getfixturevalue("engines")
    if request.param == "ssh":
        return request.getfixturevalue("servers").target("far", "ssh://host-a")
    return request.param


def lines(line, **options):
    return list(farside.command(line, **options).submit().logs(follow=True))


def test_a_job_cannot_change_the_stored_output_of_another(on):
    prepare = farside.command(PREPARE, on=on, outputs="d").submit()
    given = {"on": on, "inputs": {"in": f"job:{prepare.id}/d"}}
    harm = "echo bad > $FARSIDE_INPUT_IN/small; echo x > in/cache && echo cached; "
    harm += "exec 2> /dev/null; chmod u+w in/large; echo bad >> in/large"
    assert lines(harm, **given) == ["cached"]
    seen = lines("ls in; cat in/small; wc -c < in/large", **given)
    assert seen == ["large", "small", "good", str(LARGE)]
    assert prepare.files() == {"d/large": LARGE, "d/small": 5}
    assert prepare.download("../got", "d/small")[0].read_text() == "good\n"


def test_a_large_input_is_shared_and_a_cache_can_lie_beside_it(servers):
    on = servers.target("far", "ssh://host-a")
    write("data/large", "x" * LARGE)
    look = "echo x > data/cache; find data -type f | sort; stat -c %i data/large"
    first, second = (lines(look, on=on, inputs="data") for _ in range(2))
    assert first[:2] == ["data/cache", "data/large"]
    assert first == second


def test_a_user_who_is_not_root_shares_a_large_input(plain_user):
    prepare = plain_user.farside("run", "-d", "--outputs=d", "sh", "-c", PREPARE).stdout.strip()
    given = "run", "-q", f"--inputs=in=job:{prepare}/d", "sh", "-c"
    refused = plain_user.farside(*given, "echo bad >> in/large", status=2)
    assert "Permission denied" in refused.stderr
    replaced = plain_user.farside(*given, "echo new > t; mv -f t in/large; cat in/large")
    assert replaced.stdout == "new\n"
    assert plain_user.farside(*given, "wc -c < in/large").stdout == f"{LARGE}\n"


def test_an_input_may_have_the_name_of_the_folder_above_it(on):
    write("pyproject.toml", "")
    write("data/mnist/train", "digits\n")
    write("data/mnist/large", "x" * LARGE)
    write("data/other", "")
    look = "ls data $FARSIDE_INPUT_DATA | grep -c train; cat data/train; wc -c < data/large"
    assert lines(look, on=on, inputs="data=data/mnist") == ["2", "digits", str(LARGE)]
    assert sorted(os.listdir("data")) == ["mnist", "other"]


def test_a_large_checkpoint_that_seeds_a_job_can_be_overwritten_and_comes_back(on):
    write("checkpoints/last", "x" * LARGE)
    options = {"on": on, "inputs": "checkpoints", "outputs": "checkpoints"}
    farside.command("echo more >> checkpoints/last", **options).run()
    assert Path("checkpoints/last").stat().st_size == LARGE + 5
