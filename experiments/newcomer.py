"""Follow the README as a new user would, and time the way from the install to an ONNX model and a report.

The last commit is cloned into a temporary folder, and installed into a new virtual environment by the README's own
command. For each --source, NAGO alone is then installed again, and the README's `nago` command runs in an empty folder
with an empty cache. At last the extras are removed, and a short `auto` must still give a model. It needs git and a
package index.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import HERE, record

DISTRIBUTION = "nago-nas"
SOURCES = ["clone", "wheel", "git"]
OF_EXTRAS = ["huggingface_hub", "onnx", "onnxruntime", "onnxscript", "soundfile", "timm"]


@dataclass(frozen=True)
class Shell:
    """Runs commands with the virtual environment `venv` active, and with no way to import the checkout."""

    venv: Path

    def run(self, command: str, folder: Path) -> str:
        variables = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHON", "NAGO_"))}
        variables["PATH"] = f"{self.venv / 'bin'}{os.pathsep}{os.environ['PATH']}"
        variables["NAGO_CACHE"] = str(folder / "cache")
        print(f"$ {command[:200]}", file=sys.stderr, flush=True)
        done = subprocess.run(shlex.split(command), cwd=folder, env=variables, stdout=subprocess.PIPE, text=True)
        if done.returncode:
            raise SystemExit(f"{done.stdout}\n{command} exited with {done.returncode}.")
        return done.stdout


def readme_commands(readme: str) -> list[str]:
    """Those of its first block: one that installs, and one that makes a model."""
    block = re.findall(r"```console\n(.*?)```", readme, re.S)[0]
    return re.findall(r"^\$ (.*)", block, re.M)


def flag_value(command: str, flag: str) -> str:
    words = shlex.split(command)
    return words[words.index(flag) + 1]


def copy_images(source: Path, target: Path, count: int) -> None:
    """The first `count` files of each class folder."""
    for folder in sorted(filter(Path.is_dir, source.iterdir())):
        (target / folder.name).mkdir(parents=True)
        for path in sorted(folder.iterdir())[:count]:
            shutil.copy(path, target / folder.name)


def reinstall(shell: Shell, source: str, clone: Path) -> None:
    """Replace NAGO itself, and keep its dependencies."""
    requirement = f"{clone}[onnx]"
    if source == "git":
        requirement = f"{DISTRIBUTION}[onnx] @ git+file://localhost{clone}"  # Older pips insist on a host.
    if source == "wheel":
        shell.run("pip wheel --no-deps --wheel-dir dist .", clone)
        requirement = f"{next(clone.glob('dist/*.whl'))}[onnx]"
    shell.run(f"pip uninstall --yes {DISTRIBUTION}", clone.parent)
    shell.run(f"pip install {shlex.quote(requirement)}", clone.parent)


def onnx_accuracy(shell: Shell, model: Path, images: Path) -> float:
    """By the script beside the file."""
    paths = sorted(images.glob("*/*"))
    lines = shell.run(shlex.join(["python", f"{model}.py", *map(str, paths)]), model.parent).splitlines()
    return statistics.fmean(
        line.rpartition(" ")[0] == path.parent.name for line, path in zip(lines, paths, strict=True)
    )


def first_model(shell: Shell, command: str, images: Path, folder: Path) -> dict[str, Any]:
    shutil.copytree(images, folder / flag_value(command, "--dataset"))
    started = time.monotonic()
    print(shell.run(command, folder), file=sys.stderr)
    minutes = (time.monotonic() - started) / 60

    output = folder / flag_value(command, "--output")
    if not (output / "report.html").is_file():
        raise SystemExit(f"{command} wrote no report.")
    exported = onnx_accuracy(shell, output / "model.onnx", images / "test")
    final = json.loads(shell.run(f"{command} --json", folder))  # The work is done, so this only gives its result.
    return {
        "minutes": minutes,
        "trials": len(list(output.glob("search/trials/*"))),
        "test_accuracy": final["test_accuracy"],
        "onnx_accuracy": exported,
        "family": final["family"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", type=Path, required=True, help="Images in train/<class>/ and test/<class>/.")
    parser.add_argument("--name", default="CIFAR-10", help="What the page of benchmarks calls them.")
    parser.add_argument("--per-class", type=int, default=500, help="Training images. A fifth as many are tested.")
    parser.add_argument("--source", choices=SOURCES, action="append", help="Default: wheel and git.")
    parser.add_argument("--no-record", action="store_true", help="Only print the result.")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        images = root / "images"
        copy_images(args.dataset / "train", images / "train", args.per_class)
        copy_images(args.dataset / "test", images / "test", args.per_class // 5)
        result: dict[str, Any] = {"data": args.name}
        result |= {f"{split}_images": len(list(images.glob(f"{split}/*/*"))) for split in ("train", "test")}

        clone = root / "clone"
        subprocess.run(["git", "clone", "--quiet", HERE.parent, clone], check=True)
        subprocess.run([sys.executable, "-m", "venv", root / "venv"], check=True)
        shell = Shell(root / "venv")
        install, command = readme_commands((clone / "README.md").read_text())
        shell.run(install, clone)
        result["commands"] = [install, command]
        result["environment_gib"] = sum(path.lstat().st_size for path in shell.venv.rglob("*")) / 2**30
        result["environment_torch"] = re.findall(r"^torch==(.*)", shell.run("pip freeze", root), re.M)[0]

        result["sources"] = {}
        for source in args.source or ["wheel", "git"]:
            reinstall(shell, source, clone)
            result["sources"][source] = first_model(shell, command, images, root / f"from-{source}")

        shell.run(f"pip uninstall --yes {' '.join(OF_EXTRAS)}", root)
        bare = json.loads(shell.run(f"nago auto --dataset {images} --max-hours 0.01 --output bare --json", root))
        result["without the extras"] = {key: bare[key] for key in ("family", "onnx", "test_accuracy")}

    if args.no_record:
        print(json.dumps(result, indent=2))
    else:
        record("newcomer", result)


if __name__ == "__main__":
    main()
