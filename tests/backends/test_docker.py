import json
import os
import shutil
import signal
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import psutil
import pytest
from far import stand_in
from support import (
    MIB,
    agent_pid,
    containers,
    fake_nvidia,
    fetch,
    free_port,
    git,
    logged,
    runner_pid,
    wait_for,
    write,
)

import farside
from farside.node.isolation import docker_cli
from farside.node.staging.image_pull import PullProgress


@pytest.fixture(params=["docker", "podman"])
def on(request, engines):
    return request.param


@pytest.fixture
def bare(testbed, engines):
    return testbed("BARE_IMAGE")


def waiting(**options):
    job = farside.command("echo up; sleep 600", **{"on": "docker", **options}).submit()
    logged(job, "up")
    return job


def inspect(job):
    return json.loads(subprocess.check_output(["docker", "inspect", f"farside-{job.id}-1"]))[0]


def test_the_container_has_what_was_asked(engines):
    cards = fake_nvidia("NVIDIA L4", "NVIDIA L4")
    job = waiting(cpus=1.5, memory="3G", gpus=2)
    host = inspect(job)["HostConfig"]
    assert (host["Memory"], host["MemorySwap"], host["ShmSize"]) == (3072 * MIB,) * 2 + (
        1536 * MIB,
    )
    assert (host["NanoCpus"], host["Init"]) == (1.5e9, True)
    assert host["DeviceRequests"][0]["DeviceIDs"] == cards
    assert {"Name": "stack", "Soft": 64 * MIB, "Hard": 64 * MIB} in host["Ulimits"]


def test_a_job_has_a_home_and_none_of_the_callers_variables(on, monkeypatch):
    def look():
        import getpass

        (Path.home() / "note").touch()
        cache = Path.home() / ".cache/runs"
        cache.write_text(cache.read_text() + "x" if cache.exists() else "x")
        pids = [most.read_text() for most in Path("/sys/fs/cgroup").glob("**/pids.max")]
        shm = os.statvfs("/dev/shm")
        told = os.environ.get("PRIVATE"), getpass.getuser(), os.getuid(), os.getgid()
        return *told, shm.f_blocks * shm.f_frsize, "2048\n" in pids, cache.read_text()

    monkeypatch.setenv("PRIVATE", "1")
    monkeypatch.setenv("USER", "ada")
    task = farside.task(look, on=on, memory="500M", packages=[])
    assert task.run() == (None, "ada", os.getuid(), os.getgid(), 1024 * MIB, False, "x")
    assert task.run()[-1] == "xx"


def test_a_job_runs_in_a_copy_at_the_same_path(on, user):
    git("init", "-q")
    write('sub dir/a,"b"/run.sh', "#!/bin/sh\npwd; cat ../link; echo new >../table").chmod(0o755)
    write("sub dir/table", "old\n")
    os.symlink("table", "sub dir/link")
    folder = Path('sub dir/a,"b"').resolve()
    done = user.farside("run", "--on", on, "./run.sh", cwd=folder)
    assert (done.stdout, Path("sub dir/table").read_text()) == (f"{folder}\nold\n", "old\n")
    assert "wrote 1 file that `outputs` does not name (../table)" in done.stderr
    assert "--all` fetches it." in done.stderr
    (copy,) = Path(os.environ["FARSIDE_HOME"]).glob("jobs/*/work")
    assert [path.read_text() for path in copy.rglob("*") if path.is_file()] == ["new\n"]


def test_an_image_with_no_python_runs_commands_alone(on, bare, user):
    run = "run", "-q", "--on", on, "--image", bare
    done = user.farside(*run, "sh", "-c", "echo out; echo err >&2; exit 3", status=3)
    assert (done.stdout, done.stderr) == ("out\n", "err\n")
    assert user.farside(*run, "sh", "-c", "kill -SEGV $$", status=139)
    assert "Could not start 'nope' in the image" in user.farside(*run, "nope", status=125).stderr
    status = farside.task(print, on=on, image=bare).submit().wait()
    assert (status.reason, "has no Python" in status.message) == ("setup", True)


def test_mounts_and_ports(on):
    write("../data/a.txt", "served")
    Path("../scratch").mkdir()
    port = free_port()
    script = "touch /data/x; touch here/y; cd /data; exec python -u -m http.server 80"
    mounts = ["../data:/data:ro", "../scratch:here"]
    job = farside.command(script, on=on, mounts=mounts, ports=f"{port}:80").submit()
    logged(job, "Serving")
    assert urllib.request.urlopen(f"http://127.0.0.1:{port}/a.txt").read() == b"served"
    assert (os.listdir("../data"), os.listdir("../scratch")) == (["a.txt"], ["y"])
    with pytest.raises(farside.SpecError, match="mounts: there is nothing at /no/such"):
        farside.command("true", on=on, mounts="/no/such").submit()


def test_a_port_is_served_from_an_image_with_no_bash(on, bare):
    port = free_port()
    script = "echo served > index.html; echo up; exec httpd -f -p 127.0.0.1:8080"
    job = farside.command(script, on=on, image=bare, ports=f"{port}:8080").submit()
    logged(job, "up")
    assert wait_for(lambda: fetch(port)) == "served\n"
    status = farside.command("true", on=on, ports=port).submit().wait()
    assert status.reason == "setup"
    assert f"port {port} cannot be used (Address already in use" in status.message
    job.cancel()
    assert farside.command("true", on=on, ports=port).run() == 0


def test_a_port_passes_on_the_end_of_a_request(engines):
    port = free_port()
    server = """
import socket
listener = socket.create_server(("127.0.0.1", 8000))
print("up", flush=True)
connection = listener.accept()[0]
connection.sendall(connection.makefile("rb").read().upper())
"""
    logged(
        farside.command(["python", "-c", server], on="docker", ports=f"{port}:8000").submit(), "up"
    )
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(b"abc")
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(9) == b"ABC"


def test_variables_arrive_whole_and_are_on_no_command_line(on):
    values = {
        "PLAIN": " a b #c ",
        "LINES": "a\nb\r",
        "LONG": "x" * 70_000,
        "EMPTY": "",
        "U": "é'\"",
    }

    def look():
        print("up", flush=True)
        while not os.path.exists(farside.context().output_dir / "go"):
            time.sleep(0.01)
        return {name: os.environ[name] for name in values}

    job = farside.task(look, on=on, env=values, packages=[]).submit()
    logged(job, "up")
    commands = [process.cmdline() for process in psutil.Process(runner_pid(job)).children()]
    assert commands and "a b #c" not in str(commands)
    Path(os.environ["FARSIDE_HOME"], "jobs", job.id, "outputs/go").touch()
    assert job.result() == values


def test_what_is_not_utf8_is_refused(on, monkeypatch):
    status = farside.command("true", on=on, env={"NAME": os.fsdecode(b"caf\xe9")}).submit().wait()
    assert status.reason == "setup"
    assert "the variable NAME is not UTF-8" in status.message
    os.mkdir(b"caf\xe9")
    monkeypatch.chdir(os.fsdecode(b"caf\xe9"))
    status = farside.command("true", on=on).submit().wait()
    assert "the working directory is not UTF-8" in status.message


@pytest.mark.parametrize(
    "option", [{"image": "x"}, {"mounts": "/tmp"}, {"ports": "1:2"}, {"shm": 1}]
)
def test_local_refuses_what_needs_a_container(home, option):
    with pytest.raises(farside.Unsatisfiable, match=f"`{next(iter(option))}` needs a container"):
        farside.command("true", **option).submit()


def test_containers_share_the_local_queue(engines):
    container, local = waiting(cpus=2), farside.task(lambda: 1).submit()
    assert local.status().message.startswith("Waiting for 1 CPU (0 of 2 free)")
    assert len(farside.jobs("running")) == 1
    container.cancel()
    assert (local.result(), containers()) == (1, [])


def test_cancel_gives_the_grace_period_and_works_at_any_moment(on):
    script = "trap 'echo saving; exit' TERM; echo up; sleep 600 & wait"
    task = farside.command(script, on=on)
    logged(job := task.submit(), "up")
    job.cancel()
    assert list(job.logs()) == ["up", "saving"]
    for state in ("queued", "starting", "running"):
        job = task.submit()
        wait_for(lambda: job.status().state in (state, "running"))  # noqa: B023
        job.cancel()
        assert job.status().state == "cancelled"
    assert containers(on) == []


def test_usage_is_the_containers(engines):
    def work():
        import time

        held = b"x" * 200 * 2**20
        while time.process_time() < 1.5:
            len(held)

    job = farside.task(work, on="docker").submit()
    usage = job.wait().usage
    assert 200 * MIB < usage.peak_memory < 300 * MIB
    assert 1 < usage.cpu_seconds < 3


def test_a_killed_runner_leaves_no_container(engines):
    job = waiting()
    os.kill(agent_pid(), signal.SIGKILL)
    os.kill(runner_pid(job), signal.SIGKILL)
    assert (job.wait().reason, containers()) == ("lost", [])


def test_a_file_left_behind_is_named(engines, user):
    git("init", "-q")
    write(".gitignore", "data/")
    write(".farsideignore", "local_*.py")
    write("data/train.csv", "1,2")
    write("local_settings.py", "")
    read = farside.task(lambda: Path("data/train.csv").read_text(), on="docker")
    hint = "data/train.csv is on this machine, but was left behind; pass it in `inputs`"
    with pytest.raises(FileNotFoundError) as raised:
        read.run()
    assert hint in str(raised.value.__cause__)
    assert hint in farside.jobs()[0].status().message
    assert read.options(inputs="data").run() == "1,2"
    run = "run", "--on", "docker"
    assert hint in user.farside(*run, "cat", "data/train.csv", status=1).stderr
    said = user.farside(*run, "python", "-c", "import local_settings", status=1).stderr
    assert "local_settings.py is on this machine" in said
    assert "left behind" not in user.farside(*run, "cat", "typo.csv", status=1).stderr


def test_an_image_is_pulled_once(on, bare, testbed, user):
    name = f"{testbed('REGISTRY')}/pulled-{os.urandom(4).hex()}"
    copy = ["skopeo", "copy", "-q", "--src-tls-verify=false", "--dest-tls-verify=false"]
    subprocess.run([*copy, f"docker://{bare}", f"docker://{name}"], check=True)
    run = "run", "--on", on, "--image", name, "true"
    assert f"Pulled {name} in" in user.farside(*run).stderr
    assert "Pulled" not in user.farside(*run).stderr
    last = user.farside(*run[:-2], f"{name}:absent", "true", status=125).stderr.splitlines()[-1]
    assert last.startswith(f"farside: The image {name}:absent could not be pulled (")
    assert last.endswith(f"check its name and tag, or run `{on} login` if it is private.")


def test_pull_progress_adds_up_the_layers():
    progress = PullProgress()
    progress.read("0123456789ab: Already exists")
    progress.read("123456789abc: Downloading [==>    ]  10.49MB/104.9MB")
    told = progress.read("Copying blob 23456789abcd [=>  ] 2.1MiB / 104.8MiB")
    assert told == "1 of 3 layers, 12 MiB of 200 MiB"


def test_a_sweep_waits_for_a_daemon_that_restarts(home, engines):
    down = write("../down", "").resolve()
    is_down_for_the_driver = f"[ $PPID != {os.getpid()} ] && [ -e {down} ]"
    stand_in("docker", f'{is_down_for_the_driver} && DOCKER_HOST=unix:///gone\nexec $real "$@"')
    sweep = farside.sweep(lambda x: {"loss": x}, {"x": [2, 1]}, minimize="loss", on="docker")
    logged(sweep.job, "does not answer")
    down.unlink()
    assert sweep.job.wait().state == "succeeded"
    assert [trial.value for trial in sweep.trials] == [2, 1]


def test_a_daemon_that_is_down_gives_one_sentence(on, user, monkeypatch):
    variable = "DOCKER_HOST" if on == "docker" else "CONTAINER_HOST"
    monkeypatch.setenv(variable, address := "unix:///no/such.sock")
    assert user.farside("run", "--on", on, "true", status=125).stderr == (
        f"farside: {on.title()}'s daemon does not answer at {address}; "
        f"start it, or set {variable} to one that runs.\n"
    )
    assert farside.jobs() == []


@pytest.mark.parametrize("target", ["local", "docker", "podman"])
def test_exec_runs_beside_the_job(target, request, user):
    if target != "local":
        request.getfixturevalue("engines")
    job = farside.command("echo made >file; echo up; sleep 600", on=target).submit()
    logged(job, "up")
    script = "cat file; echo $FARSIDE_JOB_ID; exit 4"
    assert user.farside("exec", job.id, "sh", "-c", script, status=4).stdout == f"made\n{job.id}\n"
    with user.start("-m", "farside", "exec", job.id, stdin=subprocess.PIPE) as shell:
        assert shell.communicate("cat file")[0] == "made\n"
    job.cancel()
    assert "is not running" in user.farside("exec", job.id, status=125).stderr


def test_a_job_moves_to_docker_on_rerun(engines, user):
    write("main.py", "import os; print(os.path.exists('/.dockerenv'), 'first')")
    user.farside("run", "--name", "n", "main.py")
    assert user.farside("rerun", "--on", "docker", "n").stdout == "True first\n"
    write("main.py", "print('second')")
    assert user.farside("rerun", "n").stdout == "True first\n"
    assert user.farside("rerun", "--on", "local", "n").stdout.endswith(" first\n")


def test_a_job_in_a_container_can_run_jobs_there(engines):
    git("init", "-q")
    write(".gitignore", "*.log")
    assert farside.task(lambda: farside.task(lambda: 7).run(), on="docker").run() == 7


def test_a_user_who_is_not_root_owns_what_the_job_writes(engines, plain_user):
    if os.geteuid() == 0:
        socket_path = os.environ["DOCKER_HOST"].removeprefix("unix://")
        plain_user.popen["extra_groups"] = [os.stat(socket_path).st_gid]
        plain_user.popen["env"]["DOCKER_HOST"] = os.environ["DOCKER_HOST"]
    script = 'touch made "$HOME/x"; id -u'
    done = plain_user.farside("run", "--on", "docker", "--outputs", "made", "sh", "-c", script)
    assert os.stat("made").st_uid == int(done.stdout) != 0
    plain_user.farside("rm", "touch")


def test_a_probe_that_is_killed_is_not_remembered(engines):
    shim = Path(os.environ["PATH"].split(":")[0], "docker")
    text = '#!/bin/sh\ncase "$2" in *farside-setup*) exit 137;; esac\n'
    text += f'exec {shutil.which("docker")} "$@"'
    write(shim, text).chmod(0o755)
    assert "status 137" in farside.task(abs, on="docker").submit(-1).wait().message
    shim.unlink()
    assert farside.task(abs, on="docker").run(-1) == 1


def test_arguments_that_take_the_container_from_farside_are_refused(home):
    with pytest.raises(farside.SpecError, match="has --rm, but farside starts and removes"):
        farside.command("true", on="docker", docker={"arguments": "--rm"}).submit()


def test_a_docker_that_is_podman_is_taken_for_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    write(tmp_path / "podman", "#!/bin/sh\n").chmod(0o755)
    for program in ("docker", "podman"):
        write(tmp_path / "docker", f'#!/bin/sh\nexec /usr/bin/{program} "$@"\n').chmod(0o755)
        assert docker_cli.choose("docker", "busybox").program == program


def test_a_daemon_with_no_controllers_runs_with_no_quota_and_refuses_a_memory_limit(bare):
    lacking = "sed -E 's/(CpuCfsQuota|MemoryLimit)\\W+true/\\1\":false/g'"
    script = (
        f'[ $1 != info ] && exec {(real := shutil.which("docker"))} "$@"; {real} "$@" | {lacking}'
    )
    write(Path(os.environ["PATH"].split(":")[0], "docker"), f"#!/bin/sh\n{script}").chmod(0o755)
    assert inspect(waiting(image=bare, cpus=1, memory="100M.."))["HostConfig"]["NanoCpus"] == 0
    status = farside.command("true", on="docker", image=bare, memory="100M").submit().wait()
    assert (status.reason, "cannot limit memory" in status.message) == ("setup", True)


def test_forward_reaches_a_server_that_the_containers_address_does_not(on, user):
    server = "echo served >a.txt; exec python -u -m http.server -b 127.0.0.1 8000"
    job = farside.command(server, on=on).submit()
    logged(job, "Serving")
    port = free_port()
    elsewhere = {**os.environ, "DOCKER_HOST": "unix:///none", "CONTAINER_HOST": "unix:///none"}
    with user.start("-m", "farside", "forward", job.id, f"{port}:8000", env=elsewhere) as forward:
        assert f"localhost:{port}" in forward.stderr.readline()
        assert urllib.request.urlopen(f"http://127.0.0.1:{port}/a.txt").read() == b"served\n"
        forward.terminate()


@pytest.fixture
def desktop(engines, tmp_path, monkeypatch):
    """Docker, whose `info` is that of Docker Desktop with a virtual machine of 300 MiB."""
    (tmp_path / "user/.docker/desktop").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    real = shutil.which("docker")
    info = json.loads(subprocess.check_output([real, "info", "--format={{json .}}"]))
    info.update(OperatingSystem="Docker Desktop", MemTotal=300 * MIB)
    answer = write(tmp_path / "info.json", json.dumps(info))
    script = f'#!/bin/sh\n[ $1 = info ] && exec cat {answer}; exec {real} "$@"'
    write(Path(os.environ["PATH"].split(":")[0], "docker"), script).chmod(0o755)


def test_a_job_that_the_virtual_machine_cannot_hold_is_refused(desktop):
    with pytest.raises(farside.Unsatisfiable, match=r"300 MiB of memory.*virtual machine"):
        farside.command("true", on="docker", memory="400M").submit()


def test_jobs_wait_for_the_virtual_machines_memory(desktop, bare):
    waiting(image=bare, memory="200M")
    second = farside.command("true", on="docker", image=bare, memory="200M").submit()
    wait_for(lambda: "100 MiB of 300 MiB free" in second.status().message)


def test_a_kill_in_a_virtual_machine_is_not_blamed_on_a_limit_above_its_size(desktop):
    hog = ["python", "-c", "b'x' * 2**30"]
    status = farside.command(hog, on="docker", memory="100M..400M").submit().wait()
    assert status.reason == "out_of_memory"
    assert "used up the 300 MiB of the containers' virtual machine" in status.message
