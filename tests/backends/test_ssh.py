import concurrent.futures
import os
import re
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import pexpect
import pytest
from support import MIB, free_port, git, logged, reaches, wait_for, wheel, write

import farside
from farside.backends.rpc.client import RpcClient
from farside.backends.rpc.transports import Ssh


def holder(on, **options):
    """A job that says which GPUs it has, and keeps them."""
    script = "echo has $CUDA_VISIBLE_DEVICES; exec sleep 600"
    return farside.command(script, on=on, **options).submit()


def cards_of(job):
    return logged(job, "has").removeprefix("has").strip()


def says(job, text):
    return wait_for(lambda: text in (message := job.status().message) and message)


@pytest.fixture
def users(servers):
    return [servers.target(user, f"ssh://{user}@host-a", cpus=4) for user in ("ada", "bob")]


@pytest.mark.parametrize("host", ["host-a", "bob@host-b"])
def test_a_script_runs_with_its_files_and_packages(servers, index, user, host):
    git("init", "-q")
    write("mine/__init__.py", "import tqdm\nWORD = 'mine'")
    write("table.csv", "1,2")
    program = """
        import os, pathlib, sys, farside, mine
        TABLE = pathlib.Path(__file__).parent / "table.csv"
        FOLDER = os.path.dirname(__file__)

        @farside.task(on="far")
        def read(fail=False):
            assert not fail, "as asked"
            texts = TABLE.read_text(), open(f"{FOLDER}/table.csv").read(), open("table.csv").read()
            return *texts, mine.WORD, sys.version_info[:2], "PRIVATE" in os.environ

        print(read.run())
        read.run(fail=True)
    """
    servers.target("far", f"ssh://{host}" if host == "host-a" else "ssh://bob@host-a")
    if host != "host-a":  # It has no route to the index, and finds what host-a built.
        user.script(program, status=1)
        write(servers.home / "config.toml", "")
        servers.target("far", f"ssh://{host}")
    done = user.script(program, status=1, env={**os.environ, "PRIVATE": "1"})
    assert done.stdout == f"('1,2', '1,2', '1,2', 'mine', {sys.version_info[:2]}, False)\n"
    assert 'assert not fail, "as asked"' in done.stderr
    assert "Welcome" not in done.stderr


def test_packages_are_read_while_the_server_starts(servers, user):
    script = f"""
        import sys
        import farside
        from farside.model import debug_log

        def note(line):
            if line == "asking host-a: about":
                print("farside.pack.environment" in sys.modules)

        debug_log.listen(note)
        farside.command(["true"], on={servers.target("far", "ssh://host-a")!r}).plan()
        """
    assert user.script(script).stdout == "True\n"


def test_a_targets_own_python_may_be_older(servers, monkeypatch):
    write("older_work.py", "import farside, sys\n@farside.task\ndef look(): return sys.version[:3]")
    monkeypatch.syspath_prepend(Path.cwd())
    on = servers.target("far", "ssh://host-b", python="python3")
    assert __import__("older_work").look.options(on=on).run() == "3.9"


def test_an_edit_sends_one_file_to_a_warm_interpreter(servers):
    write("pyproject.toml", "")
    for number in range(20):
        write(f"file{number}", str(number))
    task = farside.task(
        lambda: (Path("file7").read_text(), os.getppid()), on=servers.target("far", "ssh://host-a")
    )
    _, runner = task.run()
    before = set((servers.far_home() / "blobs").iterdir())
    write("file7", "edited")
    assert task.run() == ("edited", runner)
    new = {path.read_text() for path in set((servers.far_home() / "blobs").iterdir()) - before}
    assert (len(new), "edited" in new) == (2, True)  # The other is the manifest.


def test_a_connection_cut_in_mid_upload_loses_nothing(servers, monkeypatch):
    Path("../weights").write_bytes(data := os.urandom(20 * MIB))
    send, puts = RpcClient._call, []

    def cutting(self, call, **options):
        if call.method == "put":
            puts.append(self._connection)
            if len(puts) == 2:
                self._connection._requests.write(b"\0\1\0\0\0half a message")
                servers.cut()
        return send(self, call, **options)

    monkeypatch.setattr(RpcClient, "_call", cutting)
    on = servers.target("far", "ssh://host-a")
    task = farside.task(lambda: Path("w").read_bytes(), on=on, inputs={"w": "../weights"})
    assert task.run() == data
    assert len(set(puts)) == 2
    puts.clear()
    assert task.run() == data
    assert len(puts) == 1


def test_following_resumes_after_a_cut_with_no_line_lost_or_doubled(servers):
    script = "for n in $(seq 300); do echo $n; [ $((n % 100)) = 0 ] && sleep 0.3; done; true"
    job = farside.command(script, on=servers.target("far", "ssh://host-a")).submit()
    lines = []
    for line in job.logs(follow=True):
        lines.append(line)
        if line in ("100", "200"):
            servers.cut()
    assert lines == [str(n) for n in range(1, 301)]


def test_a_restarted_server_reports_lost_and_ended_jobs_need_no_server(servers, user):
    on = servers.target("far", "ssh://host-c")
    done, job = farside.task(lambda: print("out") or 7, on=on).submit(), holder(on)
    assert (done.result(), cards_of(job)) == (7, "")
    with concurrent.futures.ThreadPoolExecutor() as thread:
        waiting = thread.submit(job.wait)
        subprocess.run(["docker", "kill", "host-c"], check=True, capture_output=True)
        try:
            assert user.farside("logs", done.id).stdout == "out\n"
            assert farside.job(done.id).result() == 7
        finally:
            subprocess.run(["docker", "start", "host-c"], check=True, capture_output=True)
        assert waiting.result().reason == "lost"


def test_what_stands_in_the_way_is_named(servers, user):
    def said(url, *lines):
        write(servers.home / "config.toml", "")
        write(servers.config, "\n".join(lines) + "\n" + config)
        return user.farside("run", "--on", servers.target("t", url), "true", status=125).stderr

    config = servers.config.read_text()
    assert "host-a:1 cannot be reached: ssh: connect to host" in said("ssh://host-a:1")
    unknown = said("ssh://host-a", "UserKnownHostsFile /dev/null", "LogLevel QUIET")
    assert "needs you to log in (Host key verification failed)" in unknown
    locked = said("ssh://stranger@host-a")
    assert "Open the connection in a terminal, and farside will share it: ssh -F" in locked
    assert "is not a host" in said("ssh://-oProxyCommand=true")


def test_hosts_behind_different_proxies_do_not_share_a_connection(tmp_path):
    hosts = "Host a\nProxyJump one\nHost b\nProxyJump two\nHost *\nHostName 127.0.0.1\n"
    config = str(write(tmp_path / "config", hosts + "SessionType none\nStdinNull yes"))
    a, b = (
        subprocess.check_output(["ssh", "-G", *Ssh(name, config).python("")[1:]], text=True)
        for name in "ab"
    )
    assert re.findall("controlpath .*", a) != re.findall("controlpath .*", b)
    assert {"sessiontype default", "stdinnull no"} < set(a.splitlines())
    with pytest.raises(farside.SpecError, match="is not a host"):
        Ssh("a:99999")


def test_the_printed_command_opens_a_connection_that_is_shared(servers, user):
    write(servers.config, "UserKnownHostsFile /dev/null\n" + servers.config.read_text())
    on = servers.target("far", "ssh://host-a")
    command = user.farside("run", "--on", on, "true", status=125).stderr.rpartition("it: ")[2]
    answers = {"SSH_ASKPASS": write("yes", "#!/bin/sh\necho yes"), "SSH_ASKPASS_REQUIRE": "force"}
    answers["SSH_ASKPASS"].chmod(0o755)
    answers["SSH_ASKPASS"] = os.path.abspath("yes")
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.run(command, shell=True, env={**os.environ, **answers}, check=True, **quiet)
    assert user.farside("run", "--on", on, "echo", "in").stdout == "in\n"


def test_users_take_turns_at_a_gpu(servers, users):
    servers.gpus(0)
    first = holder("ada", gpus=1)
    assert cards_of(first) == "0"
    second = holder("bob", gpus=1)
    assert "ada holds 1 CPU and 1 GPU" in says(second, "Waiting for 1 GPU (0 of 1 free)")
    third = holder("ada", gpus=1, priority=5)
    says(third, "after bob")
    first.cancel()
    assert cards_of(second) == "0"
    says(third, "bob holds")
    second.cancel()
    assert cards_of(third) == "0"


def test_cpus_count_across_users_and_a_dead_claim_frees_itself(servers, users):
    from support import processes_of

    cards_of(holder("ada", cpus=4))
    waiting = holder("bob")
    says(waiting, "Waiting for 1 CPU (0 of 4 free); ada holds 4 CPUs")
    peek = farside.command(["ls", str(servers.far_home())], on="bob").submit()
    processes = processes_of(servers.far_home())
    for signal in ("suspend", "kill"):
        for process in processes:
            getattr(process, signal)()
    cards_of(waiting)
    assert (peek.wait().reason, "Permission denied" in next(peek.logs())) == ("exit", True)


def test_a_gpu_that_a_stranger_uses_is_avoided(servers, users):
    servers.gpus(20000, 0)
    assert cards_of(holder("ada", gpus=1)) == "1"
    job = holder("ada", gpus=1)
    says(job, "an unlisted program (19.5 GiB) holds 1 GPU")
    servers.gpus(0, 0)
    assert cards_of(job) == "0"


def test_a_card_is_shared_by_memory_and_all_takes_the_machine(servers, users, capfd, user):
    servers.gpus(0, 0)
    shares = [holder(on, gpu_memory="10G", gpu_share=True, cpus=0.5) for on in (*users, "ada")]
    assert sorted(map(cards_of, shares)) == ["0", "0", "1"]
    assert "counted, not enforced" in capfd.readouterr().err
    (row,) = user.json("targets", "bob")
    assert (row["free_cpus"], [bool(gpu["user"]) for gpu in row["gpus"]]) == (2.5, [True, True])
    assert "0 of 2 NVIDIA L4" in user.farside("targets").stdout
    with pytest.raises(farside.Unsatisfiable, match=r"1 GPU with 40 GiB.*L4 \(22.5 GiB\)"):
        holder("ada", gpu_memory="40G")
    whole = holder("bob", gpus="all", gpu_memory="24G")
    for job in shares:
        job.cancel()
    assert cards_of(whole) == "0,1"
    says(holder("ada"), "Waiting for 1 CPU")


def test_several_hosts_share_the_work_and_a_dead_one_is_passed_over(servers, capfd):
    dead = servers.target("dead", "ssh", hosts=["host-a:1"])
    assert "dead was passed over: " in str(farside.command("true", on=[dead, "local"]).plan())
    on = servers.target("lab", "ssh", hosts=["host-a:1", "host-a", "host-b"], cpus=1)
    assert set(farside.task(lambda _: socket.gethostname(), on=on).map(range(4))) == {
        "host-a",
        "host-b",
    }
    assert "Passed over a host. host-a:1 cannot be reached" in capfd.readouterr().err
    jobs = [reaches(holder(on), "running") for _ in range(2)]
    assert {job.status().message for job in jobs} == {"Running on host-a.", "Running on host-b."}
    made = farside.command("hostname >$FARSIDE_OUTPUT_DIR/name", on=on).submit()
    used = farside.command("cat name; hostname", on=on, inputs=f"job:{made.id}/name").submit()
    for job in jobs:
        job.cancel()
    assert (used.result(), len(set(used.logs()))) == (0, 1)
    assert (
        farside.task(
            lambda: farside.context().inputs["name"].read_text(), inputs=f"job:{made.id}/name"
        ).run()[:5]
        == "host-"
    )


def test_an_image_runs_in_the_servers_docker(servers, testbed):
    write("pyproject.toml", "")
    write(servers.folder / "set/a", "data")
    wheel("wheels", "alpha")

    def look():
        return (
            os.getuid(),
            os.getcwd(),
            Path("/set/a").read_text(),
            __import__("alpha").VERSION,
        )

    options = {
        "mounts": f"{servers.folder}/set:/set:ro",
        "packages": "wheels/alpha-1.0-py3-none-any.whl",
    }
    task = farside.task(
        look, on=servers.target("far", "ssh://host-a"), image=testbed("IMAGE"), **options
    )
    assert task.run() == (2001, os.getcwd(), "data", "1.0")
    # The container could not have written these.
    assert list(servers.far_home().glob("environments/*/lib/*/site-packages/__pycache__/alpha.*"))
    assert list(servers.far_home().glob("kits/*/farside/cli/__pycache__/*"))


def test_mounts_outputs_exec_and_forward(servers, user):
    write(servers.folder / "set/a.txt", "served")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = f"echo made >out.txt; python -u -m http.server -b 127.0.0.1 {port}"
    on, mounts = servers.target("far", "ssh://bob@host-a"), str(servers.folder / "set")
    job = farside.command(script, on=on, mounts=mounts, outputs="*.txt").submit()
    logged(job, "Serving")
    words = "sh", "-c", 'cat set/a.txt; echo " $1"; exit 3', "sh", "it's !$x"
    assert user.farside("exec", job.id, *words, status=3).stdout == "served it's !$x\n"
    on_a_terminal = pexpect.run(f"{sys.executable} -m farside exec {job.id} cat set/a.txt")
    assert on_a_terminal.endswith(b"served")
    with user.start("-m", "farside", "forward", job.id, str(port)) as forward:
        assert f"localhost:{port}" in forward.stderr.readline()
        assert urllib.request.urlopen(f"http://127.0.0.1:{port}/set/a.txt").read() == b"served"
        job.cancel()
        assert forward.wait() == 0
    assert [path.read_text() for path in job.download("got")] == ["made\n"]
    user.farside("rm", job.id)
    assert (os.listdir(servers.far_home("bob") / "jobs"), os.listdir(mounts)) == ([], ["a.txt"])
    with pytest.raises(farside.Unsatisfiable, match="not read-only"):
        farside.command("true", on=on, mounts=f"{mounts}:ro").submit()


def test_keep_warm_holds_the_place_from_others_until_it_is_idle(servers, users):
    servers.gpus(0)
    cards_of(first := holder("ada", gpus=1, keep_warm=600))
    says(other := holder("bob", gpus=1), "ada holds")
    first.cancel()
    again = farside.task(lambda: farside.context().gpus, on="ada", gpus=1, keep_warm=1)
    assert again.run() == ["0"]
    assert cards_of(other) == "0"


def test_a_dead_host_holds_up_no_other_and_loses_no_job(servers, user):
    a, b = servers.target("a", "ssh://host-a"), servers.target("b", "ssh://host-b")
    ended = farside.command("true", on=b).submit()
    ended.wait()
    alive, stranded = holder(a), holder(b)
    with servers.unreachable("host-b"):
        listing = user.farside("ls")
        assert (ended.id in listing.stdout, stranded.id in listing.stdout) == (True, True)
        assert f"last known state: {stranded.id}" in listing.stderr
        said = user.farside("cancel", stranded.id, alive.id, status=125).stderr
        assert f"Not cancelled: {stranded.id}" in said
        assert alive.wait().state == "cancelled"
        assert "job" in user.farside("run", "--on", b, "--on", a, "true").stderr
    assert cards_of(stranded) == ""


def test_an_interrupted_upload_goes_on_where_it_was(servers, monkeypatch):
    Path("../weights").write_bytes(data := os.urandom(10 * MIB))
    send, sent = RpcClient._call, []

    def interrupting(self, call, **options):
        if call.method == "put":
            sent.append(sum(len(part.data) for part in call.args[0]))
            if len(sent) == 2:
                raise KeyboardInterrupt
        return send(self, call, **options)

    monkeypatch.setattr(RpcClient, "_call", interrupting)
    on = servers.target("far", "ssh://host-a")
    task = farside.task(lambda: Path("w").read_bytes(), on=on, inputs={"w": "../weights"})
    with pytest.raises(KeyboardInterrupt):
        task.submit()
    assert (farside.jobs(), task.run()) == ([], data)
    assert sum(sent[2:]) < 7 * MIB


def test_the_jobs_of_two_jobs_do_not_share_an_agent(servers, user):
    def outer():
        import farside.client.targets
        import farside.node.agent.agent_client

        return farside.task(abs).run(-1) and farside.client.targets.current_home().agent_socket

    on = servers.target("far", "ssh://host-a")
    task = farside.task(outer, on=on, packages=[], env={"FARSIDE_HOME": str(servers.folder / "in")})
    assert task.run() != task.run()


def test_a_job_that_another_client_saw_end_is_read_afresh(servers, user):
    gate = servers.folder / "gate"
    on = servers.target("far", "ssh://host-a")
    job = farside.command(f"until test -e {gate}; do sleep 0.1; done", on=on).submit()
    says(job, "Running")
    gate.touch()
    user.farside("wait", job.id)
    assert job.status().state == "succeeded"


def test_forward_reaches_localhost_in_a_container(servers, testbed, user):
    server = "echo served >a.txt; exec python -u -m http.server -b 127.0.0.1 8000"
    on = servers.target("far", "ssh://host-a")
    job = farside.command(server, on=on, image=testbed("IMAGE")).submit()
    logged(job, "Serving")
    port = free_port()
    with user.start("-m", "farside", "forward", job.id, f"{port}:8000") as forward:
        assert f"localhost:{port}" in forward.stderr.readline()
        assert urllib.request.urlopen(f"http://127.0.0.1:{port}/a.txt").read() == b"served\n"
        forward.terminate()
