"""Reports in Chromium, with a mouse on a wide screen and with a finger on a narrow one."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import soundfile
from clocks import counted_time
from helpers import DIGITS_ARCH, SMALL_SEARCH, image_folder, plane
from PIL import Image

import nago

pytestmark = [pytest.mark.chromium, pytest.mark.slow]
AWKWARD = "it's $(touch hit) <b>"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@contextlib.contextmanager
def opened(browser, report, width):
    is_phone = width < 700
    errors = []
    with browser.new_page(viewport={"width": width, "height": 800}, has_touch=is_phone, is_mobile=is_phone) as page:
        page.on("pageerror", errors.append)
        page.goto(report.files[0].resolve().as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") == width
        yield page
    assert not errors


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def covered_front(output, objectives):
    """Each point of the front covers a beaten one, which came first."""
    directions = ["minimize"] * len(objectives)
    with nago.create_study(
        space=plane(), objectives=objectives, directions=directions, method="random", budgets=[1], output=output
    ) as study:
        for step in range(4):
            for worse in 1e-4, 0:
                metrics = {"error": 1 / (1 + step) + worse, "size": step + worse, "delay": step**2 + worse}
                study.tell(study.ask(), metrics)
    return study


@pytest.mark.parametrize("width", [1280, 400])
@pytest.mark.parametrize("objectives", [["error", "size"], ["error", "size", "delay"]], ids=len)
def test_each_point_of_a_front_names_its_trial_and_finds_its_row(browser, width, objectives):
    with opened(browser, nago.report(covered_front("s", objectives)), width) as page:
        assert page.locator("#front .plot").count() == {2: 1, 3: 3}[len(objectives)]
        for figure in page.locator("#front figure").all():
            marks = figure.locator(".scatterlayer .trace").last.locator(".point")
            assert marks.count() == 4
            for place, trial in enumerate([7, 5, 3, 1]):
                figure.evaluate("figure => figure.scrollIntoView({block: 'center'})")
                (page.touchscreen.tap if width < 700 else page.mouse.move)(*centre(marks.nth(place)))
                figure.locator(".hovertext", has_text=f"trial {trial},").wait_for()
                page.wait_for_timeout(200)  # The label stays, and Plotly's own does not replace it.
                [label] = figure.locator(".hovertext").all_text_contents()
                assert label.startswith(f"trial {trial},")
                assert page.locator("tr.picked td[data-label=trial]").all_text_contents() == [str(trial)]
            figure.get_by_text("Go to the row of trial 1").click()
            assert 0 <= page.locator("tr.picked").bounding_box()["y"] < 800


def test_on_a_phone_a_swipe_scrolls_and_nothing_is_covered_or_cut_off(browser):
    settings = {"space": "hnag-small", "objectives": ["error", "flops"], "method": "random", "budgets": [1]}
    study = nago.search(task=lambda config, budget, seed: config["top_p"], trials=4, output="s", **settings)
    with opened(browser, nago.report(study), 400) as page:
        assert page.locator(".headline").bounding_box()["y"] < 100
        assert page.locator(".modebar-btn").count() == 0
        assert page.evaluate("[...document.querySelectorAll('.table')].every(t => t.scrollWidth <= t.clientWidth)")
        plot = page.locator("#front .plot")
        plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
        ticks, top = plot.locator(".ytick").all_text_contents(), page.evaluate("scrollY")
        x, y = centre(plot)
        session = page.context.new_cdp_session(page)
        for kind, rise in ("touchStart", 0), *(("touchMove", 20 * step) for step in range(1, 8)), ("touchEnd", None):
            points = [] if rise is None else [{"x": x + rise / 4, "y": y - rise}]
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        page.wait_for_timeout(200)
        assert page.evaluate("scrollY") > top + 50
        assert plot.locator(".ytick").all_text_contents() == ticks


def run_all_commands(browser, report, width, cli):
    """As a user would: copied from the page, read by a shell, and run in the page's folder."""
    with opened(browser, report, width) as page:
        commands = []
        for code in page.locator("code.command").all():
            code.click()
            commands.append(page.evaluate("getSelection().toString()").strip())
    with contextlib.chdir(report.files[0].parent):
        for command in commands:
            if not command.startswith("nago "):
                program = [sys.executable, "-c", command]
                if command.startswith("python "):
                    program = ["bash", "-c", f"{shlex.quote(sys.executable)}{command.removeprefix('python')}"]
                assert subprocess.run(program, capture_output=True, check=True).stdout
                continue
            script = f"""nago() {{ printf '%s\\0' "$@"; }}; {command}"""
            words = subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout.split(b"\0")
            cli(*map(os.fsdecode, words[:-1]))
    assert commands and not list(Path().rglob("hit"))
    return commands


def findings(report):
    return dict(report.tables["answer"][["question", "answer"]].values)


@pytest.mark.parametrize("width", [1280, 400])
def test_every_command_on_a_studys_page_runs_and_the_next_report_uses_its_result(browser, cli, width):
    settings = SMALL_SEARCH | {"objectives": ["val_error", "flops"], "method": "mo-bohb", "compile": False}
    study = nago.search(budgets=[1], trials=3, output=AWKWARD, **settings)
    before = nago.report(study)
    assert "has not been compared with a baseline or with random samples" in findings(before)["In short"]
    run_all_commands(browser, before, width, cli)

    for _, row in before.tables["front"].iterrows():
        trained = nago.Architecture.load(study.folder / f"samples/trial-{row.trial}/trained.json")
        assert trained == nago.Architecture.load(study.trial_folder(row.trial) / "architecture.json")
        assert asdict(nago.count_costs(trained))["flops"] == row["flops"]
    after = findings(nago.report(AWKWARD))
    assert "speedrun reaches" in after["Against baselines"]
    assert re.search(r"With the same budget, (8|9|10|11) random generators", after["Against random samples"])
    assert "3 fresh samples have a mean test error" in after["How sure it is"]
    assert nago.load_study(AWKWARD).trials == study.trials


@pytest.mark.parametrize("method", ["delta-nas", "morph"])
def test_every_command_on_a_refinements_page_runs(browser, cli, method):
    DIGITS_ARCH.save("a.json")
    small = {key: SMALL_SEARCH[key] for key in ("train_size", "val_size", "batch_size", "device")}
    own = {"pairs": 4} if method == "delta-nas" else {}
    nago.refine("a.json", method=method, epochs=2, trials=4, pool=16, compile=False, output="s", **small, **own)
    run_all_commands(browser, nago.report("s"), 1280, cli)
    assert "With the same budget" in findings(nago.report("s"))["Against random samples"]


@pytest.mark.parametrize("width", [1280, 400])
def test_every_command_on_a_runs_page_runs_and_its_pictures_show(browser, cli, width):
    images = image_folder(Path(f"data {AWKWARD}"), ("blue", "red"), count=20)
    shutil.copytree(image_folder(Path("more"), ("blue",), count=20, size=(13, 13)) / "blue", images / "<b>navy")
    arch = nago.Generator(nago.WS(3, 2, 0.5), None, None, max_params=4000).sample(0, image_size=12, classes=3)
    nago.fit(arch, images, epochs=1, device="cpu", output=AWKWARD)
    run_all_commands(browser, nago.report(AWKWARD), width, cli)
    report = nago.report(AWKWARD, with_inputs=True)
    assert "speedrun, which is made by hand, reaches" in findings(report)["Against baselines"]
    with opened(browser, report, width) as page:
        pictures = page.locator("#mistakes img").evaluate_all("all => all.map(image => image.naturalWidth)")
        assert pictures and set(pictures) == {12}
        assert "<b>navy" in page.locator(".matrix th").all_text_contents()
        assert page.locator("b").count() == 0


def test_a_click_on_a_point_holds_while_the_pointer_crosses_others(browser):
    with opened(browser, nago.report(covered_front("s", ["error", "size"])), 1280) as page:
        figure = page.locator("#front figure")
        figure.evaluate("figure => figure.scrollIntoView({block: 'center'})")
        marks = figure.locator(".scatterlayer .trace").last.locator(".point")
        page.mouse.click(*centre(marks.nth(3)))
        page.mouse.move(*centre(marks.nth(0)), steps=5)
        assert figure.locator(".aside a").text_content() == "Go to the row of trial 1"
        page.mouse.click(*centre(marks.nth(0)))
        assert figure.locator(".aside a").text_content() == "Go to the row of trial 7"


def test_the_winners_command_is_on_the_first_screen_and_the_keyboard_copies_it(browser):
    study = nago.search(budgets=[1], trials=2, output=AWKWARD, compile=False, **SMALL_SEARCH)
    with opened(browser, nago.report(study), 1280) as page:
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        first = page.locator("code.command").first
        assert first.bounding_box()["y"] < 400
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        page.get_by_text("Copied").wait_for()
        assert page.evaluate("navigator.clipboard.readText()") == first.text_content()
        assert f"--trial {study.best().id} --trained" in first.text_content()


def many_classes():
    rng = np.random.default_rng(0)
    for number in range(24):
        (folder := Path("data", f"a class with a very long name and <b>{'w' * 40} {number}")).mkdir(parents=True)
        colour = rng.integers(200, size=3)
        for index in range(12):
            Image.fromarray((colour + rng.integers(55, size=(8, 8, 3))).astype(np.uint8)).save(folder / f"{index}.png")
    return "data"


def sounds():
    rng = np.random.default_rng(0)
    for name, pitch in ("low", 0.1), ("high", 0.5):
        Path("data", name).mkdir(parents=True)
        for index in range(30):
            soundfile.write(f"data/{name}/{index}.wav", np.sin(pitch * rng.uniform(1, 1.5) * np.arange(1600)) / 2, 8000)
    return "data"


def arrays(target):
    x = np.random.default_rng(0).normal(size=(200, 2, 16))
    y = x.mean(2) if target == "number" else x.mean(2) > 0
    return nago.Dataset.from_arrays(x, y, target=target, layout="ncl")


@pytest.mark.parametrize(
    "data",
    [many_classes, sounds, lambda: arrays("labels"), lambda: arrays("number")],
    ids=["classes", "sound", "labels", "numbers"],
)
def test_the_page_of_a_race_opens_with_the_model_its_limit_and_snippets_that_run(browser, cli, data, monkeypatch):
    counted_time(monkeypatch)
    result = nago.auto(data(), max_hours=0.025, limits="flops=4e5", pretrained=False, compile=False, output=AWKWARD)
    report = nago.report(AWKWARD)
    for width in 1280, 400:
        with opened(browser, report, width) as page:
            first = page.locator("#answer")
            assert f"{result.metrics['export']['latency']:.3g} ms" in first.locator(".figures").text_content()
            assert first.locator(".shape-label-text").text_content().strip() == "limit 400k"
            assert {*report.tables["contenders"].family, "winner"} == set(
                first.locator(".legendtext").all_text_contents()
            )
            assert first.locator("code.command").first.bounding_box()["y"] < 800
            assert page.locator("b").count() == 0
    assert any("model.onnx" in command for command in run_all_commands(browser, report, 1280, cli))
