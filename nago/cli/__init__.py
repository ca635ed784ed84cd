"""The `nago` command. It parses, calls the API and prints; the work is imported only once a command runs."""

from collections.abc import Callable, Iterable

import typer

from nago.cli import checks, outputs, sampling, studies, training
from nago.cli.command import Report, about, command
from nago.cli.help import EXAMPLES, Command, Commands
from nago.settings import (
    AUTO,
    REFINE,
    SEARCH,
    CommonSettings,
    DataSettings,
    Execution,
    FileSettings,
    FoldSettings,
    MethodSettings,
)
from nago.settings.schema import Setting

app = typer.Typer(
    cls=Commands,
    epilog=EXAMPLES["auto"][0],
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _add(heading: str, name: str, function: Callable[..., Report], *groups: Iterable[Setting]) -> None:
    register = app.command(name, cls=Command, epilog="\n".join(EXAMPLES[name]), rich_help_panel=heading)
    register(command(function, *groups))


app.callback(context_settings={"help_option_names": ["-h", "--help"]})(about)


_MAKE, _FOLLOW, _USE, _CHECK = "Make a model", "Follow a search or a training", "Use a model", "Look and check"


_PLUGINS = CommonSettings.settings("plugins")


_SEARCH = [one for one in SEARCH.settings.values() if one.group != MethodSettings.title]


_add(_MAKE, "auto", studies.auto, AUTO.settings.values())


_add(_MAKE, "search", studies.search, _SEARCH)


_add(_MAKE, "refine", studies.refine, REFINE.settings.values())


_add(_MAKE, "sample", sampling.sample, sampling.SAMPLE, _PLUGINS)


_add(_MAKE, "train", training.train, training.TRAIN.settings.values())


_add(_FOLLOW, "status", studies.status, _PLUGINS)


_add(_FOLLOW, "report", outputs.report, _PLUGINS)


_add(_FOLLOW, "cancel", studies.cancel)


_add(_FOLLOW, "import-hpbandster", outputs.import_hpbandster)


_add(_USE, "eval", training.evaluate, training.EVAL, _PLUGINS)


_add(_USE, "predict", outputs.predict, FileSettings.settings("layout", "path_column"), _PLUGINS)


_add(
    _USE,
    "export",
    outputs.export,
    DataSettings.settings("dataset", "data_dir", "split"),
    FileSettings.settings(),
    _PLUGINS,
)


_add(_USE, "info", outputs.info, _PLUGINS)


_add(_USE, "draw", outputs.draw, _PLUGINS)


_add(_CHECK, "list", checks.listing, _PLUGINS)


_add(_CHECK, "check-plugin", checks.check_plugin)


_add(_CHECK, "bench", training.bench, training.BENCH)


_add(_CHECK, "doctor", checks.doctor, Execution.settings("device"))


_data = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Look at a data set.")


_data.command("check", cls=Command, epilog=EXAMPLES["check"][0], rich_help_panel="Commands")(
    command(
        checks.check,
        DataSettings.settings(),
        FileSettings.settings(),
        CommonSettings.settings("seed", "plugins"),
        FoldSettings.settings(),
    )
)


app.add_typer(_data, name="data", cls=Commands, epilog=EXAMPLES["check"][0], rich_help_panel=_CHECK)


def main() -> None:
    app(prog_name="nago")
