"""A warm job skips the teardown of its libraries only where nothing could notice."""

import os
import sqlite3

import pytest

# It stands for a forkserver and its job. Only the long way out frees the inherited witness.
PROGRAM = """
    import gc, os, sys
    from farside.node.function import fast_exit

    class Witness:
        def __del__(self, write=os.write):
            write(1, b"torn down")

    witness = Witness()
    {preloaded}
    inherited = set(sys.modules)
    gc.freeze()
    {job}
    fast_exit.exit_process(0, inherited, thorough=False)
    """
OPEN_DATABASE = (
    "import sqlite3; database = sqlite3.connect('kept.db'); "
    "database.executescript('pragma journal_mode=wal; create table losses(loss)')"
)


def is_torn_down(user, job, preloaded=""):
    return user.script(PROGRAM.format(job=job, preloaded=preloaded)).stdout == "torn down"


def test_usual_modules_of_the_standard_library_allow_the_fast_exit(user):
    modules = "argparse, csv, datetime, decimal, gzip, hashlib, json, math, pickle, random, uuid"
    assert not is_torn_down(user, f"import {modules}, statistics, subprocess, tempfile, zipfile")


def test_an_open_file_of_such_a_module_is_finished(user):
    assert is_torn_down(user, "import bz2; file = bz2.open('kept.bz2', 'w'); file.write(b'kept')")


def test_a_compiled_module_of_a_library_gets_the_teardown(user):
    assert is_torn_down(user, "import psutil")


@pytest.mark.parametrize("preloaded", ["", "import sqlite3"])
def test_an_open_database_is_closed(user, preloaded):
    assert is_torn_down(user, OPEN_DATABASE, preloaded)
    assert not os.path.exists("kept.db-wal")
    database = sqlite3.connect("kept.db")
    assert database.execute("select * from losses").fetchall() == []
    database.close()
