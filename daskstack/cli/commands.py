"""The commands and their options. `actions` implements them, and is imported only to run one."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import click

from daskstack.cli.help_text import GroupedHelpCommand
from daskstack.cli.launch import run_action
from daskstack.errors import SettingError
from daskstack.formatting import escape_text

_TASKS = ("regression", "classification")
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _combine_options(*decorators: Decorator) -> Decorator:
    return lambda command: reduce(lambda inner, add: add(inner), reversed(decorators), command)


def _repeatable_option(name: str, metavar: str, text: str, **kwargs: Any) -> Decorator:
    return click.option(name, metavar=metavar, multiple=True, help=f"{text} Repeatable.", **kwargs)


def _parse_pairs(_: click.Context, option: click.Parameter, texts: Sequence[str]) -> dict[str, str]:
    # The messages omit the values, which may be credentials.
    pairs: dict[str, str] = {}
    for key, separator, value in (text.partition("=") for text in texts):
        if not (key and separator):
            raise SettingError(f"{option.opts[0]} takes {option.metavar}.")
        if key in pairs:
            raise SettingError(f"{option.opts[0]} sets {key!r} more than once. Keep one value.")
        pairs[key] = value
    return pairs


def _parse_storage_options(*arguments: Any) -> dict[str, Any] | None:
    pairs: dict[str, Any] = _parse_pairs(*arguments)
    for key, value in pairs.items():
        if value in ("true", "false") or value.startswith("{"):
            try:
                pairs[key] = json.loads(value)
            except ValueError as error:
                raise SettingError(f"--storage-option {key} is not valid JSON: {error}.") from None
    return pairs or None


_json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
_overwrite_option = click.option(
    "--overwrite", is_flag=True, help="Replace earlier daskstack output."
)
_threshold_option = click.option(
    "--threshold", type=float, metavar="P", help="Decision threshold. Default: the model's."
)
_checkpoint_option = click.option(
    "--checkpoint", metavar="DIR", help="Save and reuse completed fits here."
)
_storage_option = _repeatable_option(
    "--storage-option",
    "KEY=VALUE",
    "Passed to fsspec, such as endpoint_url=URL.",
    callback=_parse_storage_options,
)
_saved_model_options = _combine_options(
    click.argument("model"),
    click.option("--allow-pickle", is_flag=True, help="Load a model with pickled estimators."),
)
_saved_roles_options = _combine_options(
    _repeatable_option("--target", "COL", "A target column. Default: as in fit."),
    click.option("--group", metavar="COL", help="The group column. Default: as in fit."),
    click.option("--weight", metavar="COL", help="The sample weight column. Default: as in fit."),
)
_data_options = _combine_options(
    click.argument("data"),
    _repeatable_option("--filter", "CONDITION", "Use only matching rows, such as 'year >= 2024'."),
    _storage_option,
)
_cluster_options = _combine_options(
    click.option("--scheduler", metavar="ADDRESS", help="The address of a running Dask cluster."),
    click.option("--workers", metavar="N", type=click.IntRange(1), help="Number of local workers."),
    click.option("--memory-limit", metavar="SIZE", help="Memory per local worker, such as 4GB."),
    click.option(
        "--dashboard-address",
        metavar="[HOST:]PORT",
        help="Address of the local cluster's dashboard. Default: 127.0.0.1:8787.",
    ),
    click.option("-q", "--quiet", is_flag=True, help="Show only results, warnings and errors."),
    click.option("-v", "--verbose", is_flag=True, help="Also log every fit of every model."),
)
_training_options = _combine_options(
    _repeatable_option("--target", "COL", "A column to predict.", required=True),
    click.option("--group", metavar="COL", help="Keep rows with the same value in one fold."),
    click.option("--time", metavar="COL", help="Use time-ordered folds on this column."),
    click.option("--gap", metavar="SPAN", help="Gap before each validation period, such as 60D."),
    _repeatable_option("--space", "COL", "Use spatial block folds on this coordinate."),
    click.option("--cell-size", type=float, help="Side of a spatial block, in coordinate units."),
    click.option("--fold-column", metavar="COL", help="One fold for each value of this column."),
    click.option("--cv", metavar="auto|K|FRACTION", help="Fold count, or holdout fraction."),
    click.option("--weight", metavar="COL", help="Sample weights, or exposure."),
    _repeatable_option("--drop", "COL", "Exclude this column from the features."),
    _repeatable_option("--feature", "COL", "Use only these features, in this order."),
    _repeatable_option("--categorical", "COL", "Treat this column as categorical."),
    _repeatable_option(
        "--monotone",
        "COL=1|-1",
        "Make the prediction increasing (1) or decreasing (-1) in this column.",
        callback=_parse_pairs,
    ),
    click.option("--task", type=click.Choice(_TASKS), help="Default: inferred from the target."),
    click.option("--loss", metavar="NAME", help="squared_error, poisson, tweedie or quantile."),
    click.option("--power", type=float, help="Power of the Tweedie loss. Default: 1.5."),
    _repeatable_option("--quantile", "Q", "Level of the quantile loss. Default: 0.5.", type=float),
    click.option("--threshold", metavar="P|f1", help="Decision threshold for two classes."),
    _repeatable_option("--model", "NAME", "Use this built-in model; 'default' is the default set."),
    click.option("--combiner", metavar="NAME", help="linear, average, best or greedy."),
    _repeatable_option(
        "--strategy", "MODEL=NAME", "Force a model's training strategy.", callback=_parse_pairs
    ),
    click.option("--config", metavar="FILE.toml", help="Custom models, combiner and folds."),
    click.option("--max-train-rows", type=int, help="Train on a sample that keeps rare classes."),
    click.option("--time-limit", type=float, metavar="S", help="Time limit of the fit in seconds."),
    _checkpoint_option,
    click.option("--seed", type=int, help="Random seed of the folds and the built-in models."),
)


class _StrictCommand(GroupedHelpCommand):
    """Runs the action of its name, and refuses option values that would be ignored."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            values, _, occurrences = self.make_parser(ctx).parse_args(list(args))
            for option, count in Counter(occurrences).items():
                if isinstance(option, click.Option) and not (option.multiple or option.is_flag):
                    if count > 1:  # click would keep only the last value
                        raise SettingError(f"{option.opts[0]} takes one value, but got {count}.")
                    if values[option.name or ""] == "":  # often an unset shell variable
                        raise SettingError(f"{option.opts[0]} needs a value, but got ''.")
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            error.message = escape_text(error.message)  # type: ignore[misc]
            raise

    def invoke(self, ctx: click.Context) -> Any:
        run_action(str(self.name), ctx.params)


class _CommandGroup(click.Group):
    command_class = _StrictCommand

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in workflow order; click would sort them


@click.group(
    cls=_CommandGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="daskstack")
def command() -> None:
    """Stacked ensembles for tables too big for one machine.

    DATA is a Parquet or CSV file, a directory, a glob, a Delta or Iceberg table, or a URL such
    as s3://bucket/table.

    \b
    daskstack demo
    daskstack fit sales/ --target units --out model/
    daskstack predict model/ tomorrow/ --out scores/
    """


@command.command()
@click.option("--out", metavar="DIR", help="Keep the data, model, scores and report here.")
@_cluster_options
def demo() -> None:
    """Generate a table, fit a stack to it and score new rows."""


@command.command()
@_data_options
@click.option("--out", metavar="MODEL", required=True, help="The directory to save the model in.")
@_training_options
@_overwrite_option
@_cluster_options
def fit() -> None:
    """Fit a stack, save it and print its leaderboard."""


@command.command()
@_data_options
@click.option("--out", metavar="MODEL", help="Check that fit could save the model here.")
@_training_options
@_overwrite_option
@_cluster_options
def plan() -> None:
    """Show the folds, strategies, memory and time of a fit, without training."""


@command.command()
@_saved_model_options
@_data_options
@click.option("--out", metavar="DIR", required=True, help="The directory to write Parquet to.")
@_repeatable_option("--keep", "COL", "Copy this column into the output.")
@click.option(
    "--reasons",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Add each row's N largest feature contributions, with the features' names.",
)
@click.option(
    "--interval", type=float, metavar="P", help="Add lower and upper, with this coverage."
)
@_threshold_option
@click.option("--allow-empty", is_flag=True, help="Accept no rows, or a feature that is all null.")
@_overwrite_option
@_json_option
@_cluster_options
def predict() -> None:
    """Score DATA into a Parquet directory. Run it again to resume an interrupted job."""


@command.command()
@_saved_model_options
@_data_options
@_saved_roles_options
@_repeatable_option("--by", "COL", "Also report metrics per value of this column.")
@click.option("--interval", type=float, metavar="P", help="Check intervals of this coverage.")
@_threshold_option
@_json_option
@_cluster_options
def evaluate() -> None:
    """Compare the stack with its base models on labeled rows."""


@command.command()
@_saved_model_options
@_data_options
@click.option("--out", metavar="MODEL", help="The directory to save it in. Default: MODEL itself.")
@_saved_roles_options
@_checkpoint_option
@_overwrite_option
@_cluster_options
def refit() -> None:
    """Retrain the base models on new rows, keeping the combiner."""


@command.command()
@_saved_model_options
@click.option("--out", metavar="FILE.html", required=True, help="The file to write.")
@_storage_option
def report() -> None:
    """Write a self-contained HTML report on a saved model."""
