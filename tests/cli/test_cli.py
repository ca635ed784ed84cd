import json
import shlex
from pathlib import Path

import pytest
from helpers import DIGITS_ARCH, SMALL_FLAGS, image_folder, python

import nago


def following(result):
    command = shlex.split(result.stdout.splitlines()[-1].removeprefix("Next: "))
    assert command[0] == "nago"
    return command[1:]


def test_each_command_prints_a_next_one_that_works(cli, tmp_path):
    images = image_folder(tmp_path / "my [red] $images;")
    flags = "--space", "hnag-small", "--pin", "mid_n=1", "--max-epochs", "2", "--trials", "3", "--no-compile"
    searched = cli("search", "--dataset", images, *flags, "--output", "it's [/bold]")
    assert "time left" in searched.stderr.lower()
    assert "it's [/bold]" in searched.stdout
    trained = cli(*following(cli(*following(searched))), "--epochs", "12")
    scored = cli(*following(trained))
    assert f"Test accuracy 100.00% (top-5 100.00%) on {len(nago.load_dataset(images).test)} inputs" in scored.stdout
    assert "Wrote" in cli(*following(cli(*following(scored)))).stdout


@pytest.fixture
def ask(cli):
    """What a command prints as JSON, beside the study `s`."""

    def ask(*words):
        return json.loads(cli(*words, "--json").stdout)

    ask("search", *SMALL_FLAGS, "--method=bohb", "--max-epochs=2", "--trials=3", "--no-compile", "--output", "s")
    return ask


def test_the_json_of_status_has_each_trial(ask):
    trials = ask("status", "s")["trials"]
    assert [(t["id"], t["state"], t["budget"]) for t in trials] == [(0, "done", 1), (1, "done", 1), (2, "done", 2)]
    assert trials[0]["config"]["mid_n"] == 1
    assert trials[0]["metrics"]["latency"] > 0


def test_the_json_of_info_has_costs_that_add_up(ask):
    paths = [row["path"] for row in ask("sample", "s", "-n", "2")["architectures"]]
    arch, info = nago.Architecture.load(paths[1]), ask("info", paths[1])
    assert (info["params"], info["nodes"], arch.image_size) == (arch.params, len(arch.operations), 8)
    assert sum(row["flops"] for row in info["stages"]) == info["flops"]
    assert sum(row["memory"] for row in info["stages"]) == pytest.approx(info["memory"])


def test_the_json_of_several_trainings_has_their_mean_and_spread(ask):
    ask("sample", "s", "-n", "2")
    both = ask("train", "s", "-n", "2", "--epochs", "1", "--output", "both")
    first, second = (run["test_accuracy"] for run in both["runs"])
    assert (both["test_accuracy"], both["count"]) == (pytest.approx((first + second) / 2), 2)
    assert both["test_accuracy_std"] == pytest.approx(abs(first - second) / 2**0.5)
    assert ask("train", "archs", "--epochs", "1", "--batch-size", "50", "--output", "both") == both
    assert [ask("eval", "both/sample-1")[key] for key in ("test_accuracy", "test_images")] == [second, 364]


@pytest.mark.parametrize("what", ["graphs", "spaces", "methods", "datasets", "recipes"])
def test_lists_show_the_same_names_to_people_and_programs(cli, what):
    names = [row["name"] for row in json.loads(cli("list", what, "--json").stdout)]
    assert len(names) >= 3
    assert all(name in cli("list", what).stdout for name in names)


def test_a_dry_run_writes_nothing(cli, tmp_path, monkeypatch):
    image_folder(tmp_path / "images")
    monkeypatch.setenv("NAGO_CACHE", str(tmp_path / "cache"))
    before = sorted(tmp_path.rglob("*"))
    for dataset in "cifar10", "images":
        assert json.loads(cli("search", "--dataset", dataset, "--dry-run", "--no-estimate", "--json").stdout)[
            "budgets"
        ] == [30, 60, 120]
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("number", ["3e6", "3_000_000", "3M", "3.0e+6", "'3000000'", "3,000,000"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_is_read_as_it_was_meant(cli, number, encoding):
    lines = ["# é", "dataset: CIFAR-10", f"max-params: {number}", "seed: 010", "trials: 9", "eta:", "pins: {mid_n: 2}"]
    Path("s.yaml").write_text("\n".join(lines), encoding, newline="\r\n")
    plan = json.loads(
        cli("search", "s.yaml", "--trials", "7", "--pin", "top_n=4", "--dry-run", "--no-estimate", "--json").stdout
    )
    assert (plan["max_params"], plan["seed"], plan["trials"], plan["shape"]["image_size"]) == (3e6, 10, 7, 32)
    assert (plan["ranges"]["mid_n"], plan["ranges"]["top_n"]) == ("2", "4")


def test_a_tilde_is_the_home_folder(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(image_folder(tmp_path / "home" / "data").parent))
    Path("s.yaml").write_text("dataset: ~/data")
    assert json.loads(cli("search", "s.yaml", "--dry-run", "--no-estimate", "--json").stdout)["shape"]["classes"] == 2


LAUGHS = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("max_epoch: 3", "Did you mean 'max_epochs'"),
        ("trials: 3\ntrials: 4", "line 2 gives 'trials' a second time"),
        ("max_params: 1,500", "max_params must be a number"),
        ("pins:\n\tmid_n: 1", "line 2"),
        ("trials:\N{NO-BREAK SPACE}3\nseed: 1", "no-break spaces"),
        ("- trials", "must hold lines"),
        ("trials: !!python/object/apply:os.getpid []", "constructor"),
        ("pins: " + "[" * 5000, "nested more than 20 deep"),
        ("pins: &a [*a]", "more than 20,000 values"),
        (LAUGHS, "more than 20,000 values"),
        ("#" * 300_000, "larger than the limit"),
    ],
    ids=range(11),
)
def test_bad_yaml_gets_a_message_that_names_the_cause(cli, text, named):
    Path("s.yaml").write_text(text)
    assert named in cli("search", "s.yaml", status=2).stderr


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("search --method bohbb", "Did you mean 'bohb'"),
        ("search --dataset nowhere", "nowhere"),
        ("search --min-epochs 9 --max-epochs 3", "min_epochs is 9"),
        ("search --eta 1", "eta"),
        ("search --trials many", "'many'"),
        ("search --limit flop=1e9", "Did you mean 'flops'"),
        ("search --limit flops", "key=value"),
        ("search --objective accuracy", "accuracy"),
        ("search --output .", "holds other files"),
        ("search missing.yaml", "missing.yaml"),
        ("status nowhere", "not a study"),
        ("sample", "--top"),
        ("sample --top chain:n=3 -n 0", "n must be"),
        ("sample --top chain:n=3 --output a.json", "another network"),
        ("train a.json --drop-path 1", "drop_path"),
        ("train a.json --dataset cifar100", "100"),
        ("train a.json -n 3", "study"),
        ("train b.json", "b.json"),
        ("eval a.json", "not a run"),
        ("info .", "Cannot read"),
        ("draw a.json --output a.gif", ".svg"),
        ("list graph", "Did you mean 'graphs'"),
        ("bench --generator tiny", "paper, median, large"),
    ],
)
def test_bad_input_exits_2_with_one_message_and_writes_nothing(cli, tmp_path, line, named):
    DIGITS_ARCH.save("a.json")
    result = cli(*line.split(), status=2)
    assert named in result.stderr
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"]


def test_help_loads_no_torch():
    code = (
        "import sys, nago.cli; nago.cli.app(['search', '--help'], standalone_mode=False); print('torch' in sys.modules)"
    )
    assert python(code).endswith("False\n")


@pytest.mark.slow
def test_sampling_training_and_the_benchmark_need_no_search_library(tmp_path):
    for name in "ConfigSpace", "botorch":
        Path(f"{name}.py").write_text("raise ImportError")
    lines = [
        "sample --top chain:n=3 --max-params 5k --dataset digits --output a.json",
        "train a.json --epochs 1",
        "bench --generator paper --path plain --path convolutions --max-params 20k --batch-size 4 --steps 1 --json",
    ]
    code = "import sys, nago.cli\nfor line in sys.argv[1:]: assert not nago.cli.app(line.split(), standalone_mode=0)"
    result = json.loads("{" + python(code, *lines).partition("\n{")[2])
    plain, alone = result["rows"]
    assert result["speedups"] == {
        "convolutions": pytest.approx(alone["images_per_second"] / plain["images_per_second"])
    }
    assert plain["peak_memory"] > 0


def test_every_public_name_exists():
    assert all(getattr(nago, name) is not None for name in nago.__all__)
