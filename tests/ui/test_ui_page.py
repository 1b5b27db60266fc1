"""The dashboard's page, in Chromium."""

import contextlib
from urllib.parse import urlsplit

import pytest
from support import Gate, reaches, wait_for
from ui_support import MARKUP, copy_of, ended, serving, shell

import farside
from benchmarks.browser import chromium, programs


class Page:
    """The page in a browser. `shows`, `has` and `find` wait for it to be so."""

    def __init__(self, browser, address):
        self.browser = browser
        self.address = address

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
def page(browser, home):
    """The page. A test fails if it leaves an error, or a breach of policy, in the console."""
    browser.get_log("browser")
    browser.set_window_size(1280, 900)
    with serving() as server:
        yield Page(browser, server.address)
        browser.get("about:blank")
        console = browser.get_log("browser")
    assert [line for line in console if line["source"] != "network"] == []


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


@pytest.mark.slow
def test_page_says_that_its_token_is_wrong(page):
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


@pytest.mark.slow
def test_page_cancels_a_sweep_with_its_trials(page):
    endless = farside.command("sleep 600 # {x}")
    sweep = farside.sweep(endless, {"x": range(9)}, minimize="loss", parallel=1)
    page.open(sweep.job)
    page.has("#trials .badge", ["running"])
    page.find("#cancel").click()
    page.find("#confirm").click()
    page.has("#job .badge", ["cancelled"] * 2)
    assert [trial.job.status().state for trial in sweep.trials] == ["cancelled"]
