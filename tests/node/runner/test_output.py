"""How what a job prints reaches its log and whoever watches."""

import contextlib
import io
import os
import pty
import sys

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import MIB, logged, runner_pid, wait_for, write

import farside
from farside.state.log_frames import FrameReader, frame


def test_bytes_pass_through_with_the_streams_apart(user):
    program = r"printf 'line\n\200'; printf 'err\r\0' >&2; printf more >> /dev/stdout"
    done = user.farside("run", "-q", "sh", "-c", program, text=False)
    assert (done.stdout, done.stderr) == (b"line\n\x80more", b"err\r\0")
    again = user.farside("logs", "printf", text=False)
    assert (again.stdout, again.stderr) == (done.stdout, done.stderr)
    assert sorted(farside.job("printf").logs()) == ["err\r\0", "line", "\ufffdmore"]


def test_output_reaches_a_text_stream_with_characters_whole(gate):
    def work():
        for byte in "né€\n".encode():
            os.write(1, bytes([byte]))

    with contextlib.redirect_stdout(io.StringIO()) as out:
        farside.task(work).run()
    assert out.getvalue() == "né€\n"


def test_output_is_live_without_a_flush(gate):
    job = farside.task(gate).submit()
    lines = job.logs(follow=True)
    assert next(lines) == "at the gate"
    assert job.status().state == "running"
    gate.open()
    assert list(lines) == []


class Terminal:
    """A Python of the user's that runs in a terminal, with all that it has shown there."""

    def __init__(self, user, *args):
        self._ours, theirs = pty.openpty()
        os.set_blocking(self._ours, False)
        self.process = user.start(*args, stdin=theirs, stdout=theirs, stderr=theirs)
        os.close(theirs)
        self._seen = b""

    def seen(self):
        with contextlib.suppress(OSError):
            while data := os.read(self._ours, 2**16):
                self._seen += data
        return self._seen.decode(errors="replace")

    def close(self):
        os.close(self._ours)


@pytest.mark.parametrize("follower", ["run", "logs"])
def test_a_progress_bar_updates_in_place(user, gate, follower):
    write(
        "bar.py",
        """
        import os, time, tqdm
        for step in tqdm.trange(6, mininterval=0, ncols=60):
            while step == 3 and not os.path.exists("gate"):
                time.sleep(0.01)
        """,
    )
    if follower == "logs":
        user.farside("run", "-d", "bar.py")
    flag = {"run": "-q", "logs": "-f"}[follower]
    with contextlib.closing(Terminal(user, "-m", "farside", follower, flag, "bar.py")) as terminal:
        wait_for(lambda: "3/6" in terminal.seen())
        assert "\n" not in terminal.seen()
        gate.open()
        assert terminal.process.wait() == 0
        assert "6/6" in terminal.seen()
        assert terminal.seen().count("\n") == 1


@pytest.mark.slow
def test_output_stays_as_it_is_beside_the_bar_of_a_map(user):
    script = """
        import time, farside

        def work(ending):
            print("word " * 30, end="", flush=True)
            time.sleep(0.1)  # So that the log has the line in two pieces.
            print("in [/data] :smile: 1.5", end=ending)

        list(farside.task(work).map(["\\n", ""]))
    """
    with contextlib.closing(Terminal(user, write("main.py", script))) as terminal:
        wait_for(lambda: terminal.seen() and terminal.process.poll() is not None)
        assert terminal.process.returncode == 0, terminal.seen()
        assert terminal.seen().count("word " * 30 + "in [/data] :smile: 1.5") == 2


def test_a_job_has_a_terminal_only_where_its_watcher_does(user):
    words = ["-m", "farside", "run", "-q", "sh", "-c", "test -t 1 && echo yes || echo no"]
    assert user.run(*words).stdout == "no\n"
    with contextlib.closing(Terminal(user, *words)) as terminal:
        terminal.process.wait()
        assert terminal.seen() == "yes\r\n"


def test_a_map_shows_its_progress_on_a_terminal(user):
    write("many.py", "import farside; print(list(farside.task(abs).map([-1, -2, -3])))")
    assert user.run("many.py").stderr == ""
    with contextlib.closing(Terminal(user, "many.py")) as terminal:
        wait_for(lambda: "[1, 2, 3]" in terminal.seen())
        assert terminal.process.wait() == 0
        assert "3/3" in terminal.seen()


@pytest.mark.slow
def test_no_line_is_lost(user):
    out = user.farside("run", sys.executable, "-c", "for n in range(200_000): print(n)").stdout
    assert out.split() == list(map(str, range(200_000)))


@pytest.mark.slow
def test_memory_stays_flat_however_much_is_printed(user, gate):
    def peak(pid):
        with open(f"/proc/{pid}/status") as status:
            return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))

    script = "head -c 200000000 /dev/zero; until [ -e gate ]; do sleep .05; done"
    with user.start("-m", "farside", "run", "sh", "-c", script, text=False) as client:
        assert sum(len(client.stdout.read(10**6)) for _ in range(200)) == 200 * 10**6
        assert max(peak(client.pid), peak(runner_pid(farside.job("head")))) < 60 * MIB
        gate.open()
    before = psutil.Process().memory_info().rss
    for piece in farside.job("head").logs():
        assert len(piece) <= 2 * MIB + 1
        assert psutil.Process().memory_info().rss < before + 60 * MIB


def test_a_reader_that_leaves_ends_the_job_as_it_would_the_command(user):
    script = "while echo y; do sleep .01; done"
    with user.start("-m", "farside", "run", "sh", "-c", script) as client:
        assert client.stdout.readline() == "y\n"
        client.stdout.close()
        assert client.wait() == 141
    assert farside.jobs()[0].wait().state == "cancelled"


@pytest.mark.slow
def test_a_log_that_cannot_be_written_does_not_end_the_job(gate):
    def work():
        gate()
        for _ in range(100):
            print("x" * 10_000)
        return "finished"

    job = farside.task(work).submit()
    logged(job, "at the gate")
    log = f"{os.environ['FARSIDE_HOME']}/jobs/{job.id}/attempt-1/output"
    os.unlink(log)
    os.symlink("/dev/full", log)
    gate.open()
    assert job.result() == "finished"
    assert "Its log was cut short: [Errno 28] No space left" in job.status().message


def bytes_with_streams(pieces):
    return [(stream, byte) for stream, data in pieces for byte in data]


@given(st.lists(st.tuples(st.integers(1, 2), st.binary(min_size=1))), st.integers(1, 20))
def test_frames_can_be_cut_anywhere(pieces, size):
    data = b"".join(frame(*piece) for piece in pieces)
    reader = FrameReader()
    read = []
    for at in range(0, len(data), size):
        read += reader.feed(data[at : at + size])
    assert bytes_with_streams(read) == bytes_with_streams(pieces)
