"""Notifications, as real HTTP and SMTP servers receive them."""

import email
import email.policy
import json
import os
import pickle
import signal
import socket
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from aiosmtpd.controller import Controller
from far import kill_agents, squeue
from support import (
    agent_pid,
    kill_watcher,
    logged,
    processes_of,
    runner_pid,
    wait_for,
    write,
)

import farside
from farside.client.notifications import deliveries_of
from farside.model import endings
from farside.model.notification import Delivery, compose
from farside.model.record import Code, Record
from farside.node.agent.notifier import deliver
from farside.node.agent.outbox import Outbox, PendingNotification
from farside.state.home import Home

slow = pytest.mark.slow
GREEDY = "print('loading', flush=True); x = b'x' * 2**30"


class Hook(ThreadingHTTPServer):
    """A webhook that keeps its messages. It answers with the statuses in `refusals` first."""

    def __init__(self, address):
        self.messages = []
        self.refusals = []
        self.token = os.urandom(8).hex()
        hook = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status = hook.refusals.pop(0) if hook.refusals else 200
                if status == 200 and self.path == f"/{hook.token}":
                    hook.messages.append(message)
                self.send_response(status)
                self.end_headers()

            def log_message(self, *_):
                pass

        super().__init__((address, 0), Handler)
        self.url = f"json://{address}:{self.server_port}/{self.token}"

    def about(self, job):
        """The bodies of the messages about a job."""
        return [message["message"] for message in self.messages if job.id in message["title"]]

    def wait_for_message(self, job):
        return wait_for(lambda: self.about(job), 100)[0]


@pytest.fixture
def hook(home):
    with Hook(os.environ.get("TESTBED_IP", "127.0.0.1")) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def mail():
    """A mail server's URL, and the list of what it has received."""
    received = []

    class Handler:
        async def handle_DATA(self, server, session, envelope):
            received.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
            return "250 OK"

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = Controller(Handler(), hostname="127.0.0.1", port=port, ready_timeout=30)
    server.start()
    yield f"mailto://127.0.0.1:{port}?from=jobs@example.org&to=ada@example.org", received
    server.stop()


def shell(line, **options):
    return farside.command(["sh", "-c", line], **options)


def settled(job):
    """A job's deliveries, once none is under way."""

    def outcome():
        found = deliveries_of(job._handle, job.status())
        is_under_way = any(each.state == "pending" for each in found)
        return [] if is_under_way else found

    return wait_for(outcome, 100)


def holders(secret, *folders):
    """The files under some folders that have a secret in them."""
    found = []
    for folder in folders:
        for path in folder.rglob("*"):
            with suppress(OSError):
                if secret.encode() in path.read_bytes():
                    found.append(path)
    return found


def test_word_of_an_ending_reaches_a_webhook_and_a_mail_server(user, hook, mail, monkeypatch):
    monkeypatch.setenv("LOGNAME", "ada")
    url, received = mail
    line = "seq 30; echo '<b>$(id)</b>' >&2; exit 3"
    job = shell(line, name="<i>x</i>", notify=[hook.url, url]).submit()
    lines = hook.wait_for_message(job).splitlines()
    assert lines[:7] == [
        "owner: ada",
        "project: work",
        f"job: {job.id} (<i>x</i>)",
        "target: local",
        "state: failed",
        "reason: exit",
        "message: Exited with status 3.",
    ]
    assert lines[7].startswith("time: ")
    assert lines[-11] == "last lines:"
    assert sorted(lines[-10:]) == [*map(str, range(22, 31)), "<b>$(id)</b>"]
    assert settled(job) == [Delivery(to, "delivered", 1) for to in ("json://...", "mailto://...")]
    (notification,) = received
    assert notification["Subject"] == f"farside: job {job.id} (<i>x</i>) failed (exit)"
    assert "reason: exit" in notification.get_body(["plain"]).get_content()
    if page := notification.get_body(["html"]):
        assert "<b>" not in page.get_content()
    assert [message["type"] for message in hook.messages] == ["failure"]


def test_a_secret_that_the_job_printed_is_not_sent(hook, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "correct-horse")
    job = shell("echo using $DB_PASSWORD; exit 3", secrets="DB_PASSWORD", notify=hook.url).submit()
    assert hook.wait_for_message(job).endswith("last lines:\nusing ***")


def test_a_message_is_short_and_inert():
    job = Record("abc123", "@everyone " * 99, "local", "local", 0, {}, "/p", Code("/p", ""))
    log = (
        b"\xff" * 9000 + b"\n" + b"y" * 500 + b"\n1%\r\x1b[31m100%\x1b[0m\r\n<!channel> {x} %s\x07"
    )
    title, body = compose(job, "ada", endings.lost("\ud800" + "z" * 9000), job.spec.resources, log)
    assert len(f"{title}\n{body}".encode().decode()) < 2000
    assert body.splitlines()[-2:] == ["100%", "<\u200b!channel> {x} %s"]
    assert "@everyone" not in title + body


def test_a_delivery_is_given_up_after_its_last_try_and_no_other_is_repeated():
    deliveries = [Delivery("down"), Delivery("up")]
    tried = []

    def send(index):
        tried.append(index)
        return "no answer" if deliveries[index].to == "down" else None

    deliver(deliveries, send, pauses=[0, 0, 0], on_change=lambda: None)
    assert tried == [0, 1, 0, 0]
    assert [each.describe() for each in deliveries] == [
        "not delivered to down after 3 tries (no answer)",
        "delivered to up",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"notify": "nosuch://hunter2"}, "URL nosuch://... is not one that Apprise can read"),
        ({"notify": "slack://hunter2"}, "URL slack://... is not one that Apprise can read"),
        ({"notify": "example.org/hunter2"}, "give an Apprise URL"),
        ({"notify": {"url": "json://hunter2"}}, "give an Apprise URL"),
        ({"notify": "HOOK"}, "the URL in HOOK is not one"),
        ({"notify": "UNSET"}, "UNSET is neither a variable that is set here nor an entry"),
        ({"notify_on": "faild"}, "Did you mean 'failed'"),
        ({"notify_on": "json://hunter2"}, "is no ending or reason"),
    ],
)
def test_a_wrong_url_is_refused_and_not_repeated(home, monkeypatch, caplog, options, message):
    monkeypatch.setenv("HOOK", "hunter2")
    with pytest.raises(farside.SpecError, match=message) as caught:
        shell("true", **options).submit()
    assert "hunter2" not in str(caught.value) + caplog.text
    assert farside.jobs() == []


def test_a_missing_extra_names_its_install_command(hook, monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(farside.SpecError, match=r"pip install apprise$"):
        shell("true", notify=hook.url).submit()


def test_a_task_does_not_give_its_url_away(hook):
    task = shell("true", notify=hook.url)
    pickled = pickle.dumps(task)
    assert hook.token not in f"{task!r} {task.plan()} {task.plan()._json()} {pickled}"
    with pytest.raises(farside.SpecError, match="stayed in the process that was given it"):
        pickle.loads(pickled).submit()


@slow
def test_a_url_is_a_secret(user, home, hook, monkeypatch):
    monkeypatch.setenv("HOOK", hook.url)
    script = """
        import os, signal, sys, farside
        def look():
            print(os.environ, sys.argv, "seen")
            signal.pause()
        farside.task(look, notify=[sys.argv[1], "HOOK"], preload=False).run()
        """
    with user.start(write("main.py", script), hook.url) as submitter:
        (job,) = wait_for(farside.jobs, 60)
        assert hook.token not in logged(job, "seen")
        for pid in (submitter.pid, *(process.pid for process in processes_of(home))):
            with suppress(OSError):
                assert hook.token not in Path(f"/proc/{pid}/cmdline").read_text()
        (notification,) = holders(hook.token, home)
        assert (notification.parent.name, notification.stat().st_mode & 0o777) == ("outbox", 0o600)
        job.cancel()
        assert holders(hook.token, home) == []
    assert len(settled(job)) == len(hook.about(job)) == 1
    assert "state: cancelled" in hook.wait_for_message(job)


@slow
def test_only_the_last_attempt_and_the_chosen_endings_are_told(home, hook):
    options = {"notify": hook.url, "notify_on": ["out_of_memory", "setup"], "memory": "60M"}
    quiet = [shell(line, **options).submit() for line in ("true", "false")]
    greedy = farside.command([sys.executable, "-c", GREEDY], retries=1, **options).submit()
    unready = shell("true", packages="absent", **options).submit()
    assert "reason: out_of_memory\nattempt: 2\n" in hook.wait_for_message(greedy)
    assert hook.wait_for_message(greedy).endswith("last lines:\nloading")
    assert "reason: setup" in hook.wait_for_message(unready)
    assert [deliveries_of(job._handle, job.wait()) for job in quiet] == [[], []]
    assert (len(hook.messages), holders(hook.token, home)) == (2, [])


@slow
def test_a_job_whose_runner_and_agent_were_killed_is_told_of_with_no_client(hook):
    job = shell("echo up; sleep 100", notify=hook.url).submit()
    logged(job, "up")
    agent = agent_pid()
    runner = runner_pid(job)
    os.kill(agent, signal.SIGSTOP)
    os.kill(runner, signal.SIGKILL)
    os.kill(agent, signal.SIGKILL)
    assert "reason: lost" in hook.wait_for_message(job)


@slow
def test_a_failed_delivery_is_recorded_and_retried_and_holds_nothing(user, hook):
    hook.refusals += [503] * 99
    job = shell("true", notify=hook.url, cpus=2).submit()
    wait_for(lambda: any(each.problem for each in deliveries_of(job._handle, job.status())), 60)
    shown = user.farside("show", job.id).stdout
    assert "not delivered to json://... after " in shown
    assert "(the service answered 503), trying again" in shown
    assert (job.result(), shell("true", cpus=2).submit().result()) == (0, 0)
    hook.refusals.clear()
    assert settled(job)[0].tries > 1
    assert user.json("show", job.id)["notifications"][0]["state"] == "delivered"
    assert len(hook.messages) == 1


@slow
def test_a_url_waits_for_no_other_and_rm_sends_what_still_waits(user, home, hook, monkeypatch):
    monkeypatch.setattr("farside.node.agent.outbox._MOST_FOR_SAME_RECIPIENTS", 1)
    outbox = Outbox.of_agent(Home(str(home)))
    jobs = [shell("true").submit() for _ in range(3)]
    for job, url in zip(jobs, [hook.url, hook.url, f"{hook.url}?method=post"]):
        job.wait()
        outbox.put(job.id, PendingNotification({"owner": "ada", "urls": [("hook", url)]}))
    outbox.send_due(*(job.id for job in jobs))
    assert outbox.jobs() == [jobs[1].id]
    user.farside("rm", *(job.id for job in jobs))
    assert all(map(hook.wait_for_message, jobs))

    def all_notifiers_have_left():
        outbox.send_due()
        return not outbox._notifiers

    wait_for(all_notifiers_have_left)
    assert (len(hook.messages), holders(hook.token, home)) == (3, [])


@slow
def test_a_rerun_looks_names_up_again_and_says_that_a_url_is_gone(user, home, hook):
    with open(home / "config.toml", "a") as config:
        config.write(f'[notify]\nteam = "{hook.url}"\n')
    first = shell("true", notify=["team", f"{hook.url}-other"]).submit()
    again = user.farside("rerun", "-d", first.id)
    assert "the URL json://... was not kept" in again.stderr
    second = farside.job(again.stdout.strip())
    assert settled(second) == [Delivery("team", "delivered", 1)]
    assert "state: succeeded" in hook.wait_for_message(second)


@slow
def test_a_container_that_is_killed_for_memory(engines, hook):
    job = farside.command(["python3", "-c", GREEDY], on="docker", memory="60M", notify=hook.url)
    assert "reason: out_of_memory" in hook.wait_for_message(job.submit())


@slow
def test_of_two_servers_the_first_sends_while_the_submitter_is_away(home, servers, index, hook):
    on = servers.target("far", "ssh", hosts=["host-a", "host-b"])
    job = shell("echo rank $FARSIDE_RANK", on=on, nodes=2, notify=hook.url).submit()
    kill_watcher(home)
    servers.cut()
    assert "[1] rank 1" in hook.wait_for_message(job)
    assert settled(job) == [Delivery("json://...", "delivered", 1)]
    far = servers.far_home()
    assert (len(hook.messages), holders(hook.token, home, far / "hosts", far / "jobs")) == (1, [])


@slow
def test_on_slurm_the_login_node_sends_or_else_the_allocation(home, cluster, hook, gate):
    options = {"on": "slurm", "memory": "400M", "notify": hook.url}
    waits = shell(f"echo up; until [ -e {gate.path} ]; do sleep 0.1; done", **options).submit()
    logged(waits, "up")
    first = shell("exit 3", **options).submit()
    kill_watcher(home)
    assert "reason: exit" in hook.wait_for_message(first)
    kill_agents(cluster)
    gate.open()
    assert "state: succeeded" in hook.wait_for_message(waits)
    wait_for(lambda: not squeue())
    assert [len(settled(job)) for job in (first, waits)] == [1, 1]
    assert (len(hook.messages), holders(hook.token, home)) == (2, [])


@slow
def test_a_pod_sends_before_it_goes_and_the_watcher_for_one_that_never_ran(
    home, user, kube, index, hook
):
    task = shell("echo bye; exit 3", on="k8s", notify=hook.url)
    assert hook.token not in str(task.plan())
    job = task.submit()
    kill_watcher(home)
    assert hook.token not in json.dumps(kube.get("jobs"))
    assert (kube.finished(job), len(hook.about(job))) == ("Failed", 1)
    assert settled(job) == [Delivery("json://...", "delivered", 1)]
    wait_for(lambda: not holders(hook.token, home))
    nowhere = {"node_selector": {"no": "such"}, "autoscaling": True}
    lost = shell("true", on="k8s", kubernetes=nowhere, notify=hook.url).submit()
    kube("delete", "jobs", "-l", f"farside/job={lost.id}")
    assert f"state: {lost.wait().state}" in hook.wait_for_message(lost)
    removed = shell("true", on="k8s", kubernetes=nowhere, notify=hook.url).submit()
    kill_watcher(home)
    user.farside("rm", "--force", removed.id)
    assert "state: cancelled" in hook.wait_for_message(removed)
    assert (len(hook.messages), holders(hook.token, home)) == (3, [])


@slow
def test_a_machine_sends_before_it_goes_and_the_watcher_for_one_that_vanished(home, rent, hook):
    cloud = rent("ec2").cloud
    job = shell("echo bye", on="ec2", notify=hook.url, keep_warm=60).submit()
    kill_watcher(home)
    assert "\ncost: " in hook.wait_for_message(job)
    assert settled(job) == [Delivery("json://...", "delivered", 1)]
    lost = shell("echo up; sleep 600", on="ec2", notify=hook.url, timeout=30).submit()
    logged(lost, "up")
    for name in cloud.alive():
        cloud.end(cloud.machine(name), "user")
    assert "reason: lost" in hook.wait_for_message(lost)
    assert hook.wait_for_message(lost).endswith("last lines:\nup")
    assert (len(hook.messages), holders(hook.token, home)) == (2, [])


@slow
def test_a_sweep_sends_one_message_that_names_its_best_trial(hook, user, gate):
    first = farside.task(gate, cpus=2).submit()  # Its trials' code must outlast a `gc` meanwhile.
    write("model.py", "import sys; x = int(sys.argv[2]); __import__('farside').report(loss=x)")
    work = farside.command([sys.executable, "model.py"])
    sweep = farside.sweep(work, {"x": [2, 1]}, minimize="loss", notify=hook.url)
    user.farside("gc", "--yes")
    gate.open()
    assert (first.wait().state, sweep.wait().state) == ("succeeded", "succeeded")
    assert "best: trial 1" in hook.wait_for_message(sweep.job).splitlines()[-1]
    assert len(hook.messages) == 1
