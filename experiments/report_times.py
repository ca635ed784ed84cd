"""Time writing the report on a study of 5,000 trials, and opening it in headless Chromium."""

import argparse
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from common import record, spread
from playwright.sync_api import sync_playwright

import nago

TRIALS, OPENINGS = 5_000, 5


def task(config: dict[str, Any], budget: int, seed: int) -> dict[str, float]:
    error = 0.05 + 1 / budget + (config["top_p"] - 0.6) ** 2 / 5 + config["mid_n"] / 300
    size = config["top_n"] * config["mid_n"] * config["bottom_n"]
    return {"error": error + 0.3 / size + np.random.default_rng(seed).normal(0, 0.003), "size": size}


def run(output: Path) -> dict[str, Any]:
    space = nago.SearchSpace.named("hnag").configuration_space
    settings = {
        "method": "hyperband",
        "objectives": ["error", "size"],
        "directions": "min,min",
        "repeats": 2,
        "trials": TRIALS,
    }
    nago.search(space=space, task=task, engine="simulated", output=output, **settings)
    started = time.perf_counter()
    [file] = nago.report(output).files
    written, opened = time.perf_counter() - started, []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(OPENINGS):
            with browser.new_page() as page:
                started = time.perf_counter()
                page.goto(file.resolve().as_uri())
                page.locator(".plot").last.locator(".trace").first.wait_for()
                page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
                opened.append(time.perf_counter() - started)
    return {
        "trials": TRIALS,
        "MiB": file.stat().st_size / 2**20,
        "write_seconds": written,
        "open_seconds": spread(opened),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="Keep the study there.")
    with tempfile.TemporaryDirectory() as folder:
        record("report_times", run(parser.parse_args().output or Path(folder)))
