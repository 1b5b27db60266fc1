"""Runs some jobs in a new state folder, and takes the dashboard's picture for the docs.

Usage: python -m scripts.screenshot, with the `test` extra, Pillow, Chromium and its driver.
"""

import io
import os
import socket
import tempfile
from pathlib import Path

from PIL import Image
from selenium.webdriver.support.wait import WebDriverWait

import farside
from benchmarks.browser import chromium, dashboard

PICTURE = Path(__file__).resolve().parent.parent / "docs/reference/ui.png"


def train(lr, width, epochs=40):
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split
    from sklearn.neural_network import MLPClassifier

    images, digits = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(images / 16, digits, random_state=0)
    model = MLPClassifier((width, width), learning_rate_init=lr, random_state=0)
    for epoch in range(1, epochs + 1):
        accuracy = model.partial_fit(x, y, classes=range(10)).score(test_x, test_y)
        farside.report(epoch=epoch, loss=model.loss_, accuracy=accuracy)
        print(f"epoch {epoch:3}  loss {model.loss_:.4f}  accuracy \x1b[32m{accuracy:.1%}\x1b[0m")
    return {"accuracy": accuracy}


def run_jobs():
    """Returns the ones to compare."""
    digits = farside.task(train, name="digits", cpus=1, memory="1GiB")
    settings = [(1e-4, 64), (1e-4, 256), (1e-3, 64), (1e-3, 256)]
    compared = [digits.submit(lr, width) for lr, width in settings]
    for job in compared:
        job.wait()
    digits.submit(-1e-3, 64).wait()
    digits.submit(1e-4, 1024, epochs=10_000)
    return compared


def take(jobs, folder):
    with dashboard() as address, chromium() as browser:
        size = {"width": 1280, "height": 800, "deviceScaleFactor": 1.5, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        browser.execute_cdp_cmd("Emulation.setScrollbarsHidden", {"hidden": True})
        ticked = "+".join(job.id for job in jobs)
        browser.get(f"{address}&view=compare&ticked={ticked}")
        for part in ("#curves svg", ".row:has(.running) .values i"):
            WebDriverWait(browser, 60).until(lambda b, p=part: b.find_elements("css selector", p))
        seen = browser.execute_script(
            """return [...document.querySelectorAll(".row, dd, td, .warning")]
                .filter((part) => part.getBoundingClientRect().top < innerHeight)
                .map((part) => part.innerText).join("\\n")"""
        )
        private = socket.gethostname(), folder, str(Path.home())
        assert not any(text in seen for text in private), seen
        picture = Image.open(io.BytesIO(browser.get_screenshot_as_png())).convert("RGB")
    picture.quantize(256, Image.Quantize.MEDIANCUT, dither=Image.Dither.NONE).save(
        PICTURE, optimize=True
    )


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            FARSIDE_HOME=folder, FARSIDE_CLAIMS=f"{folder}/claims", FARSIDE_ON="local"
        )
        Path(folder, "config.toml").write_text("[targets.local]\ncpus = 2\n")
        try:
            take(run_jobs(), folder)
        finally:
            for job in farside.jobs():
                job.cancel()


if __name__ == "__main__":
    main()
