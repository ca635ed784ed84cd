"""Run the tutorial's commands, write what they print into its page, and take the picture of its report."""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from playwright.sync_api import sync_playwright

from nago.inference.export import SCRIPT

PAGE = Path(__file__).with_name("tutorial.md")
PICTURE = PAGE.with_name("report.png")
REPORT = "runs/auto/report.html"
BLOCK = re.compile(r"Save this as\s`(?P<name>[^`]+)`:\n\n```\w+\n(?P<code>.*?)```|```console\n(?P<shell>.*?)```", re.S)
CLASSES, IMAGES_A_CLASS = 4, 1000
_SET_UP = re.compile(r"Reading|Training:|Test:|Device|Probing|Heats|Teaching|Searching|Finalists|The final tr|\d+%\. ")
_COLUMNS = 100
_PICTURE_SIZE = {"width": 1280, "height": 660}


def lay_out(images: Path, folder: Path) -> None:
    """Fill `my-images` with the first classes of `images`, and `new` with one further image of two of them."""
    (folder / "new").mkdir()
    for index, source in enumerate(sorted(filter(Path.is_dir, images.iterdir()))[:CLASSES]):
        *known, unseen = sorted(source.iterdir())[: IMAGES_A_CLASS + 1]
        (folder / "my-images" / source.name).mkdir(parents=True)
        for path in known:
            shutil.copy(path, folder / "my-images" / source.name)
        if index % 3 == 0:
            shutil.copy(unseen, folder / "new" / f"{source.name}{unseen.suffix}")


def shortened(output: str) -> str:
    """Without the lines of set-up, and wrapped."""
    kept: list[str] = []
    for line in map(str.rstrip, output.splitlines()):
        if not _SET_UP.match(line):
            kept.append(textwrap.fill(line, _COLUMNS))
        elif kept[-1:] != ["..."]:
            kept.append("...")
    return "".join(f"{line}\n" for line in kept)


def printed(command: str, folder: Path) -> str:
    variables = os.environ | {"COLUMNS": str(_COLUMNS), "NAGO_CACHE": str(folder / "cache"), "PYTHONUNBUFFERED": "1"}
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        shlex.split(command), cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{command} exited with {done.returncode}:\n{done.stdout}")
    return shortened(done.stdout.replace(f"{folder.resolve()}{os.sep}", ""))


def with_script(page: str) -> str:
    """The page with the script that `nago export` writes, for the tutorial's own file."""
    script = SCRIPT.read_text().replace('__file__.removesuffix(".py")', '"runs/auto/model.onnx"')
    return re.sub(r"(?<=```python\n).*?(?=```)", lambda _: script, page, count=1, flags=re.S)


def followed(page: str, folder: Path) -> str:
    """The page with the output of its commands, which run in `folder`."""

    def follow(block: re.Match[str]) -> str:
        if block["name"]:
            (folder / block["name"]).write_text(block["code"])
            return block[0]
        commands = re.findall(r"^\$ (.*)", block["shell"], re.M)
        return "```console\n" + "".join(f"$ {command}\n{printed(command, folder)}" for command in commands) + "```"

    return BLOCK.sub(follow, page)


def photograph(folder: Path, picture: Path) -> None:
    """Of the report in `folder`, with paths as they are from there."""
    text = (folder / REPORT).read_text("utf-8").replace(f"{folder.resolve()}{os.sep}", "")
    (report := folder / "shown.html").write_text(text, "utf-8")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport=_PICTURE_SIZE)
        page.goto(report.resolve().as_uri(), wait_until="networkidle")
        page.screenshot(path=picture)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", help="A folder with a subfolder of JPEG files for each class.")
    parser.add_argument("--keep", type=Path, help="Work in this new folder, and not in a temporary one.")
    args = parser.parse_args()
    if not args.images or not Path(args.images).is_dir():
        parser.error("Name a folder of images, such as CIFAR-10's train/.")
    if not shutil.which("chromium"):
        parser.error("The picture needs chromium on the PATH.")
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.keep or Path(temporary)
        folder.mkdir(exist_ok=True)
        lay_out(Path(args.images), folder)
        PAGE.write_text(followed(with_script(PAGE.read_text()), folder))
        photograph(folder, PICTURE)


if __name__ == "__main__":
    main()
