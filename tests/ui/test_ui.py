"""The dashboard: its guards and answers over HTTP, its page in Chromium, and `ls --watch`."""

import contextlib
import http.client
import json
import os
import pty
import signal
import threading
from urllib.parse import urlencode, urlsplit

import psutil
import pytest
from support import Gate, fake_tool, logged, reaches, wait_for, write

import farside
from benchmarks.browser import chromium, programs
from farside.client.targets import current_home
from farside.state.job_index import JobStore, new_id
from farside.ui.logs import KEPT
from farside.ui.server import Server

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"


class Client:
    def __init__(self, address):
        assert address, "the server did not start"
        self.port, self.token = urlsplit(address).port, address.partition("#token=")[2]

    def send(self, path, method="GET", **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, path, headers=headers)
            reply = connection.getresponse()
            reply.body = reply.read()
            return reply

    def ask(self, route, status=200, **query):
        reply = self.send(f"/api/{route}?{urlencode(query)}", Authorization=f"Bearer {self.token}")
        assert reply.status == status, reply.body
        return json.loads(reply.body)

    def listed(self, **query):
        """Once every target has answered."""

        def settled():
            answer = self.ask("jobs", **query)
            return all(job.get("state") or job["problem"] for job in answer["jobs"]) and answer

        return [job["id"] for job in wait_for(settled)["jobs"]]

    def whole(self, route, **query):
        return wait_for(lambda: (answer := self.ask(route, **query))["over"] and answer)


@pytest.fixture
def server(home):
    with Server(current_home(), 0) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def client(server):
    return Client(server.address)


def shell(script, **options):
    return farside.command(["sh", "-c", script], **options).submit()


def ended(job):
    job.wait()
    return job


def copy_of(home, job, **changes):
    """A job like one that has ended, without the time that it takes to run."""
    id, old = new_id(), home / "jobs" / job.id
    record = {**json.loads((old / "job.json").read_text()), "id": id, **changes}
    write(home / "jobs" / id / "job.json", json.dumps(record))
    events = "attempt-1/runner.jsonl"
    write(home / "jobs" / id / events, (old / events).read_text())
    with open(home / "index.jsonl", "a") as index:
        print(json.dumps([id, record["name"]]), file=index)
    return id


def test_the_command_serves_loopback_until_ctrl_c(user):
    with user.start("-m", "farside", "ui") as process:
        client = Client(process.stdout.readline().strip())
        assert client.ask("jobs") == {"jobs": [], "more": False}
        running = psutil.Process(process.pid)
        assert {each.laddr.ip for each in running.net_connections()} == {"127.0.0.1"}
        assert client.token not in str([running.cmdline(), running.environ()])
        refused = user.farside("ui", "--port", str(client.port), status=125)
        assert f"Port {client.port} cannot be used" in refused.stderr
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        assert client.token not in process.stderr.read()


def test_only_the_page_with_its_token_is_answered(client):
    job = reaches(shell("sleep 100"), "running")
    token, cancel = f"Bearer {client.token}", f"/api/cancel?job={job.id}"
    for status, headers in [
        (401, {}),
        (401, {"Authorization": token[:-1]}),
        (401, {"Authorization": "Bearer é"}),
        (403, {"Authorization": token, "Host": f"elsewhere.example:{client.port}"}),
        (403, {"Authorization": token, "Host": "localhost.elsewhere.example"}),
        (403, {"Authorization": token, "Origin": "http://elsewhere.example"}),
        (403, {"Authorization": token, "Origin": f"http://127.0.0.1:{client.port + 1}"}),
        (403, {"Authorization": token, "Origin": "null"}),
        (403, {"Authorization": token, "Sec-Fetch-Site": "same-site"}),
    ]:
        for method, path in (("GET", "/api/jobs"), ("POST", cancel)):
            reply = client.send(path, method, **headers)
            assert (reply.status, job.id.encode() in reply.body) == (status, False), headers
    assert client.send("/", Host="elsewhere.example").status == 403
    assert client.send("/../server.py", Authorization=token).status == 404
    assert client.send(cancel, Authorization=token).status == 404
    assert job.status().state == "running"

    page = client.send("/")
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    assert client.token.encode() not in page.body
    tunnel = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert client.send(cancel, "POST", Authorization=token, **tunnel).status == 200
    assert job.wait().state == "cancelled"


def test_bad_questions_are_refused_with_the_cause(client):
    job = ended(shell("true"))
    assert "Did you mean 'failed'?" in client.ask("jobs", 400, state="faild")["error"]
    assert "not a whole number" in client.ask("jobs", 400, page=-1)["error"]
    assert "no rank 3" in client.ask("log", 400, job=job.id, rank=3)["error"]
    assert "not a sweep" in client.ask("trials", 400, job=job.id)["error"]
    assert "no job" in client.ask("job", 404, job=f"../jobs/{job.id}")["error"]


def test_downloads_are_attachments_from_the_outputs_alone(client, server):
    private = write("private", "not an output").absolute()
    name = 'a "b"\r\nc é.html'
    script = 'cd "$FARSIDE_OUTPUT_DIR"; mkdir d; echo "$1" > "d/$2"; ln -s "$3" link; echo said'
    job = ended(farside.command(["sh", "-c", script, "sh", MARKUP, name, str(private)]).submit())
    [file] = client.ask("outputs", job=job.id)["files"]
    assert file["name"] == f"d/{name}"
    reply = client.send(file["link"])
    assert reply.body.decode() == f"{MARKUP}\n"
    assert reply.headers["Content-Type"] == "application/octet-stream"
    disposition = "attachment; filename*=UTF-8''a%20%22b%22%0D%0Ac%20%C3%A9.html"
    assert reply.headers["Content-Disposition"] == disposition
    assert client.send(client.ask("job", job=job.id)["log"]).body == b"said\n"

    assert client.send(file["link"].replace("name=d", "name=e")).status == 401
    assert client.send(file["link"], Sec_Fetch_Site="cross-site").status == 403
    for outside in ("link", "../job.json", "d/../../job.json", str(private)):
        assert client.send(server.link(job.id, outside)).status == 404


def test_jobs_are_paged_and_filtered_and_the_first_page_reads_no_others(client, home, monkeypatch):
    failed, fine = ended(shell("exit 3", labels={"team": "Birds"})), ended(shell("true"))
    copies = [copy_of(home, fine) for _ in range(150)]
    running = reaches(shell("sleep 100", name="long"), "running")
    everything = [running.id, *reversed(copies), fine.id, failed.id]

    read, record = set(), JobStore.record
    monkeypatch.setattr(JobStore, "record", lambda self, id: read.add(id) or record(self, id))
    assert client.listed() == everything[:50]
    assert read <= set(everything[:64])
    assert client.listed(page=3) == everything[150:]
    assert [client.ask("jobs", page=n)["more"] for n in (2, 3)] == [True, False]
    assert client.listed(state="active") == client.listed(q="LON local") == [running.id]
    assert client.listed(state="failed") == client.listed(q="team=birds") == [failed.id]


def test_a_silent_target_and_damaged_jobs_hide_no_other(client, home, gate):
    fake_tool(
        "ssh",
        f"""
        import os, time
        while "-G" not in sys.argv and not os.path.exists({str(gate.path)!r}):
            time.sleep(0.01)
        print("ssh: connect to host far port 22: Connection timed out", file=sys.stderr)
        sys.exit(255)
        """,
    )
    fine = ended(shell("true"))
    far = copy_of(home, fine, target="far", url="ssh://far")
    torn, garbled = copy_of(home, fine), copy_of(home, fine)
    write(home / "jobs" / torn / "job.json", "{")
    write(home / "jobs" / garbled / "attempt-1/runner.jsonl", '{"event": "ended"}\n')

    def jobs():
        return {job["id"]: job for job in client.ask("jobs")["jobs"]}

    try:
        wait_for(lambda: jobs()[fine.id].get("state") and jobs()[garbled]["problem"])
        assert "damaged" in jobs()[torn]["problem"]
        assert "cannot be read" in jobs()[garbled]["problem"]
        assert "state" not in client.ask("job", job=far)
    finally:
        gate.open()
    wait_for(lambda: "timed out" in (jobs()[far]["problem"] or ""))
    assert jobs()[fine.id]["state"] == "succeeded"


def test_a_log_is_followed_by_offset_and_bounded(client, gate):
    def talk():
        os.write(1, "one é".encode()[:-1])
        wait_for(gate.path.exists)
        os.write(1, "é two\n".encode()[1:])
        wait_for(lambda: os.path.exists("again"))
        print("x" * 2 * KEPT, "last")

    job = farside.task(talk).submit()
    first = wait_for(lambda: (answer := client.ask("log", job=job.id))["text"] and answer)
    assert (first["text"], first["over"]) == ("one ", False)
    gate.open()
    logged(job, "two")
    second = client.ask("log", job=job.id, offset=first["end"])
    assert (second["text"], second["cut"]) == ("é two\n", False)
    write("again", "")
    last = client.whole("log", job=job.id, offset=second["end"])
    assert (len(last["text"]), last["text"][-7:], last["cut"]) == (KEPT, "x last\n", True)


def test_long_curves_are_thinned_and_keep_their_spikes(client):
    def train():
        for step in range(5000):
            farside.report(step=step, loss=99 if step == 1234 else 1 / (step + 1), note="text")
        farside.report(step=5000, loss=float("nan"))
        farside.report(score=0.5)

    job = ended(farside.task(train, memory="256M..1G").submit())
    answer = client.whole("plots", job=job.id)
    loss, score = answer["metrics"]
    points = loss["lines"][0]["points"]
    assert (loss["title"], loss["x"], loss["latest"]) == ("loss", "step", "nan")
    assert len(points) <= 802 and points == sorted(points)
    assert [points[0], points[-1]] == [[0, 1], [4999, 1 / 5000]] and [1234, 99] in points
    assert (score["x"], score["lines"][0]["points"]) == ("report", [[1, 0.5]])
    marks = {mark["label"]: mark["value"] for mark in answer["usage"][0]["marks"]}
    assert marks == {"peak": job.status().usage.peak_memory, "asked for": 2**28, "limit": 2**30}


@pytest.mark.slow
def test_the_usage_of_nodes_on_one_machine_is_plotted_for_one(client, gate):
    job = farside.task(gate, nodes=2, cpus=0.5).submit()
    wait_for(lambda: client.ask("plots", job=job.id)["usage"])
    gate.open()
    memory = client.whole("plots", job=job.id)["usage"][0]
    assert 0 < max(y for _, y in memory["lines"][0]["points"]) <= job.status().usage.peak_memory


@pytest.mark.slow
def test_a_job_on_a_server(client, servers):
    script = 'echo hello; echo 42 > "$FARSIDE_OUTPUT_DIR/answer"; exec sleep 100'
    job = shell(script, on=servers.target("box", "ssh://ada@host-b"))
    wait_for(lambda: client.ask("log", job=job.id)["text"] == "hello\n")

    def samples():
        usage = client.ask("plots", job=job.id)["usage"]
        return usage[0]["lines"][0]["points"] if usage else []

    wait_for(lambda: len(samples()) > 2)  # More than one look at a server brings.
    [file] = client.ask("outputs", job=job.id)["files"]
    assert client.send(file["link"]).body == b"42\n"
    with servers.unreachable("host-b"):
        last = wait_for(lambda: (answer := client.ask("job", job=job.id))["problem"] and answer)
        assert last["state"] == "running"
    wait_for(lambda: not client.ask("job", job=job.id)["problem"])
    client.send(f"/api/cancel?job={job.id}", "POST", Authorization=f"Bearer {client.token}")
    wait_for(lambda: client.ask("job", job=job.id)["state"] == "cancelled")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("on", "fixture"), [("docker", "engines"), ("slurm", "cluster"), ("k8s", "kube")]
)
def test_a_job_in_a_container_an_allocation_or_a_pod(request, client, on, fixture):
    request.getfixturevalue(fixture)
    script = """echo 42 > "$FARSIDE_OUTPUT_DIR/answer"
        echo '{"loss": 1}' >> "$FARSIDE_METRICS_FILE"
        echo hello; exec sleep 300"""
    job = shell(script, on=on, memory="200M")

    def text():
        return client.ask("log", job=job.id)["text"]

    wait_for(lambda: "hello\n" in text(), 90)
    assert client.listed(state="active") == [job.id]
    wait_for(lambda: client.ask("plots", job=job.id)["metrics"])
    [file] = client.ask("outputs", job=job.id)["files"]
    assert client.send(file["link"]).body == b"42\n"
    client.send(f"/api/cancel?job={job.id}", "POST", Authorization=f"Bearer {client.token}")
    wait_for(lambda: client.ask("job", job=job.id)["state"] == "cancelled", 90)


def test_ls_watch_redraws_a_terminal(user, gate):
    job = reaches(farside.task(gate, name="watched").submit(), "running")
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "LINES": "20"}
    with user.start("-m", "farside", "ls", "--watch", stdout=theirs, env=environment) as process:
        os.close(theirs)  # So that its end would end a read.
        seen = bytearray()

        def shows(text):
            return wait_for(lambda: text in seen or seen.extend(os.read(ours, 2**16)))

        assert shows(b"1 running") and shows(job.id.encode())
        gate.open()
        assert shows(b"1 succeeded")
        process.send_signal(signal.SIGINT)
        assert shows(b"\x1b[?1049l") and process.wait() == 130  # The old screen is back.
    os.close(ours)


@pytest.mark.slow
def test_ls_watch_in_a_pipe_prints_changes(user, gate):
    other = ended(shell("true"))
    job = reaches(farside.task(gate, name="watched").submit(), "running")
    with user.start("-m", "farside", "ls", "--watch", "--name", "watched") as process:
        rows = (line.split()[:3] for line in process.stdout if job.id in line or other.id in line)
        assert next(rows) == [job.id, "watched", "running"]
        gate.open()
        assert next(rows) == [job.id, "watched", "succeeded"]
        process.terminate()
    assert "--watch draws a table" in user.farside("ls", "-w", "--json", status=125).stderr


class Page:
    def __init__(self, browser, address):
        self.browser, self.address = browser, address

    def open(self, job=None):
        self.browser.get(self.address + (f"&job={job.id}" if job else ""))

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.browser.execute_script(script, selector)

    def shows(self, selector, text=""):
        return wait_for(lambda: any(text in each for each in self.texts(selector)))

    def has(self, selector, texts):
        with contextlib.suppress(AssertionError):
            wait_for(lambda: self.texts(selector) == texts)
        assert self.texts(selector) == texts

    def find(self, selector):
        return wait_for(lambda: self.browser.find_elements("css selector", selector))[0]

    def press(self, *keys):
        from selenium.webdriver import ActionChains

        ActionChains(self.browser).send_keys(*keys).perform()


@pytest.fixture(scope="module")
def browser():
    if not all(programs()):
        pytest.skip("needs chromium and chromedriver")
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    """It fails a test that leaves an error, or a breach of the page's policy, in the console."""
    browser.get_log("browser")
    browser.set_window_size(1280, 900)
    yield Page(browser, server.address)
    browser.get("about:blank")
    assert [line for line in browser.get_log("browser") if line["source"] != "network"] == []


@pytest.mark.slow
def test_page_follows_a_job_from_the_queue_to_its_cancellation(page, gate, tmp_path):
    def train():
        print("10%\r50%\r", end="", flush=True)
        print("\x1b[32m100%\x1b[0m\n\x1b]0;title\x07a 1\nb 1\x1b[A\ra 2\n\nhalf \x1b[3", end="")
        for step in range(3):
            farside.report(step=step, loss=2.0**-step)
        (farside.context().output_dir / "model.txt").write_text("weights")
        wait_for(Gate("second").path.exists, 100)
        print("1mred\x1b[m")
        farside.report(step=3, loss=0.125)
        wait_for(lambda: False, 100)

    reaches(farside.task(gate, cpus=2).submit(), "running")
    job = farside.task(train, cpus=1, memory="512M", name="birds").submit()
    page.open()
    page.shows(".row .why", "Waiting for 1 CPU")
    assert "token" not in page.browser.current_url
    page.find(f"[data-id='{job.id}']").click()
    page.shows("#job .message", "Waiting for 1 CPU")

    gate.open()
    page.has(".terminal div", ["100%", "a 2", "b 1", "half "])
    page.has("#metrics .readout", ["0.25"])
    Gate("second").open()
    page.has(".terminal .ansi2, .terminal .ansi1", ["100%", "red"])
    page.has("#metrics .readout", ["0.125"])
    assert len(page.texts("#metrics .line circle")) == 4
    page.shows("#usage text", "asked for 512 MiB")

    saving = {"behavior": "allow", "downloadPath": str(tmp_path)}
    page.browser.execute_cdp_cmd("Browser.setDownloadBehavior", saving)
    page.find("#outputs a").click()
    saved = tmp_path / "model.txt"
    wait_for(lambda: saved.exists() and saved.read_text() == "weights")

    page.find("#cancel").click()
    assert job.status().state == "running"
    page.find("#confirm").click()
    page.has("#job .badge", ["cancelled"])
    assert job.status().state == "cancelled"
    loaded = page.browser.execute_script(
        "return performance.getEntriesByType('resource').map((entry) => entry.name)"
    )
    assert {urlsplit(url).netloc for url in loaded} == {urlsplit(page.address).netloc}


@pytest.mark.slow
def test_page_shows_a_jobs_text_as_text(page):
    def fail():
        print(MARKUP)
        farside.report(**{MARKUP: 1})
        (farside.context().output_dir / MARKUP.partition("<s")[0]).touch()
        raise ValueError(MARKUP)

    page.open(ended(farside.task(fail, name=MARKUP, labels={"note": MARKUP}).submit()))
    for part in (".row .name", ".row .why", "h1", ".message", ".terminal", "figcaption", "dd"):
        page.shows(part, MARKUP)
    page.shows("#outputs a", "<img src=x")
    assert page.texts("main img, main script") == []


@pytest.mark.slow
def test_page_by_keyboard_in_a_narrow_window(page, home):
    from selenium.webdriver import Keys

    def greet():
        print("I am", farside.context().rank)

    ended(farside.task(greet, processes=2, name="pair").submit())
    fine = ended(shell("true"))
    for _ in range(50):
        copy_of(home, fine)
    page.browser.set_window_size(420, 800)
    page.open()
    page.find("[rel=next]").send_keys(Keys.ENTER)
    page.has(".row .name", [fine.name, "pair"])
    page.press("/", "pai")
    page.has(".row .name", ["pair"])
    page.press(Keys.TAB, "j", Keys.ENTER)
    page.shows(".terminal", "[1] I am 1")
    assert not page.find("#list").is_displayed()
    overflow = "return [document.body, job].some((e) => e.scrollWidth > e.clientWidth)"
    assert not page.browser.execute_script(overflow)
    page.find("select").send_keys("rank 1")
    page.has(".terminal div", ["I am 1"])
    page.press(Keys.TAB, Keys.ESCAPE)
    wait_for(page.find("#list").is_displayed)

    page.browser.get(page.address + "x")
    page.shows(".warning", "each run has a new token")


@pytest.mark.slow
def test_page_compares_a_sweeps_trials(page):
    def train(lr, kind):
        assert (lr, kind) != (1, "b")
        for step in (1, 2):
            farside.report(step=step, loss=(lr + (kind == "a")) / step)

    sweep = farside.sweep(train, {"lr": [0.01, 1], "kind": ["a", "b"]}, minimize="loss")
    page.open(sweep.job)
    sweep.wait()
    page.has("#trials td:nth-child(2)", ["0.005", "0.505", "1", ""])
    page.shows("#trials .message", "0.005 with lr=0.01, kind=b")
    titles = ["loss of the best", "loss by lr", "loss by kind", "loss by trial"]
    page.has("#trials figcaption b", titles)
    page.find("#trials th:nth-child(2) button").click()
    page.has("#trials td:nth-child(2)", ["1", "0.505", "0.005", ""])
    page.find("#trials .best a").click()
    page.has("#job .heading code", [sweep.best.job.id])
    page.shows("#job .heading a", "its sweep")
    page.find("#states a:last-child").click()
    page.has(".row .name", [sweep.job.name])

    endless = farside.command("sleep 600 # {x}")
    sweep = farside.sweep(endless, {"x": range(9)}, minimize="loss", parallel=1)
    page.open(sweep.job)
    page.has("#trials .badge", ["running"])
    page.find("#cancel").click()
    page.find("#confirm").click()
    page.has("#job .badge", ["cancelled"] * 2)
    assert [trial.job.status().state for trial in sweep.trials] == ["cancelled"]
