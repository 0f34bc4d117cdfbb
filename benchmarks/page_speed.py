"""How long the HTML report of 8 ranks of 126 layers takes to open in Chromium, and then to open a slow step.

    python benchmarks/page_speed.py [--run RUN]

The ranks are those of fleet.py. Unlike ones cannot be folded, so their page holds eight of everything.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from fleet import Fleet, stored_rank, write_fleet
from playwright.sync_api import Browser, sync_playwright

REPEATS = 5
PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
BROWSERS = ("chromium", "chromium-browser", "google-chrome")


def open_once(browser: Browser, path: Path) -> tuple[float, float, float]:
    """Seconds until the page is painted, the processor time of its thread by then, and seconds for the click."""
    page = browser.new_context(offline=True).new_page()
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})
    start = time.perf_counter()
    page.goto(path.as_uri())
    page.evaluate(PAINTED)
    opened = time.perf_counter()
    metrics = {each["name"]: each["value"] for each in session.send("Performance.getMetrics")["metrics"]}
    page.evaluate("document.querySelector('.view.shown [data-slowest] tbody button').click()")
    page.evaluate(PAINTED)
    clicked = time.perf_counter()
    assert page.locator("dialog tbody tr").count()
    page.context.close()
    return opened - start, metrics["ThreadTime"], clicked - opened


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, help="a run of one rank, in place of the stored one")
    given = parser.parse_args()
    with TemporaryDirectory() as folder, sync_playwright() as playwright:
        scratch, program = Path(folder), next(filter(None, map(shutil.which, BROWSERS)))
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-background-networking"])
        template = given.run or stored_rank(scratch)
        for name in ("alike", "unlike"):
            write_fleet(template, Fleet(8, are_alike=name == "alike"), scratch / name)
            path = scratch / f"{name}.html"
            with path.open("w") as file:
                command = [sys.executable, "-m", "ledgerprobe", "report", str(scratch / name), "--format", "html"]
                subprocess.run(command, stdout=file, check=True)
            times = [open_once(browser, path) for _ in range(REPEATS)]
            opens, busy, click = map(statistics.median, zip(*times, strict=True))
            size = path.stat().st_size / 1e6
            print(f"{name}: {size:.1f} MB opens in {opens:.2f} s ({busy:.2f} s busy), and a step in {click:.2f} s")


if __name__ == "__main__":
    main()
