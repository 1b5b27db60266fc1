"""The same files always give the same layer."""

import os
import tarfile

import pytest
from support import write

from farside import SpecError
from farside.images.layers import make_layer


def fill(root):
    write(f"{root}/b/run", "x").chmod(0o700)
    os.link(write(f"{root}/b/data", "y"), f"{root}/b/twin")
    os.symlink("b", f"{root}/a")
    os.mkdir(f"{root}/open")
    os.chmod(f"{root}/open", 0o777)


@pytest.fixture
def layer(tmp_path):
    return make_layer(str(tmp_path), "one", "code", fill)


def test_a_layer_is_made_once(layer, tmp_path):
    assert make_layer(str(tmp_path), "one", "code", pytest.fail) == layer


def test_the_umask_does_not_change_a_layer(layer, tmp_path):
    umask = os.umask(0)
    try:
        other = make_layer(str(tmp_path), "two", "code", fill)
    finally:
        os.umask(umask)
    assert other._replace(path=layer.path) == layer


def test_a_layer_has_no_owner_time_or_mode_of_this_machine(layer):
    with tarfile.open(layer.path) as archive:
        entries = list(archive)
    assert {(entry.uid, entry.gid, entry.mtime) for entry in entries} == {(0, 0, 315532800)}
    assert [(entry.name, entry.mode, entry.linkname or entry.size) for entry in entries] == [
        ("a", 0o777, "b"),
        ("b", 0o755, 0),
        ("b/data", 0o644, 1),
        ("b/run", 0o755, 1),
        ("b/twin", 0o644, 1),
        ("open", 0o777, 0),
    ]


def test_a_pipe_is_refused(tmp_path):
    with pytest.raises(SpecError):
        make_layer(str(tmp_path), "odd", "code", lambda root: os.mkfifo(f"{root}/pipe"))


def test_a_name_that_would_mark_a_deletion_is_refused(tmp_path):
    with pytest.raises(SpecError):
        make_layer(str(tmp_path), "odd", "code", lambda root: write(f"{root}/.wh.etc", ""))
