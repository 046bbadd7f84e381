"""The layout of a command's help: its options in groups, then names and examples."""

import click

# Repeated here so that --help imports no numerical library. A test compares them with the source.
MODEL_NAMES = (
    *("lightgbm", "linear", "pairs", "deep", "smooth", "network", "shallow", "wide_network"),
    *("random", "plain_random"),
)
STRATEGY_NAMES = (
    *("whole", "binned", "prefit", "moments", "dask", "incremental", "data-parallel", "staged"),
    "sharded",
)

# An option that is not listed belongs to "Output".
_OPTION_GROUPS = {
    "Data": "target weight filter drop feature categorical storage-option",
    "Folds": "cv group time gap space cell-size fold-column",
    "Objective": "task loss power quantile threshold monotone",
    "Models": "model combiner strategy config max-train-rows time-limit seed",
    "Output": "",
    "Cluster": "scheduler workers memory-limit dashboard-address",
}
_TRAINING_EXAMPLES = """\
daskstack {command} sales/ --target units --drop receipt --out model/
daskstack {command} sales/ --target units --time day --loss poisson \\
    --model linear --model lightgbm --out model/"""


class GroupedHelpCommand(click.Command):
    """Groups the help of the commands that have the training options."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if not any("--strategy" in parameter.opts for parameter in self.params):
            return super().format_options(ctx, formatter)
        titles = {f"--{n}": title for title, names in _OPTION_GROUPS.items() for n in names.split()}
        records: dict[str, list[tuple[str, str]]] = {title: [] for title in _OPTION_GROUPS}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                records[titles.get(parameter.opts[0], "Output")].append(record)
        for title, rows in records.items():
            with formatter.section(title):
                formatter.write_dl(rows)
        with formatter.section("Built-in models (--model)"):
            formatter.write_text(
                f"{', '.join(MODEL_NAMES)}; or default, for the table's default set"
            )
        with formatter.section("Strategies (--strategy)"):
            formatter.write_text(", ".join(STRATEGY_NAMES))
        with formatter.section("Examples"):
            formatter.write_text("\b\n" + _TRAINING_EXAMPLES.format(command=self.name))
