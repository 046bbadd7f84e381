"""The implementation of each command, in terms of the public estimator methods."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from daskstack.cli import demo_data, printing
from daskstack.cli.config import Options, create_estimator
from daskstack.errors import SettingError, StorageError
from daskstack.estimators import StackingClassifier, StackingRegressor, load
from daskstack.estimators.base import BaseStack
from daskstack.execution.file_input import Files
from daskstack.execution.target_input import TargetNames
from daskstack.model.multi_output import require_intervals
from daskstack.persistence.bundle import check_destination


def run_fit(options: Options) -> None:
    stack, out = create_estimator(options), options["out"]
    _check_model_destination(options, out)
    with _connect_cluster(stack, options):
        stack.fit(_get_files(options), **_get_roles(options))
        # Save before the cluster closes, so that a failed shutdown cannot lose the model.
        stack.save(out)
    printing.print_outputs(stack.task_, stack._summaries, printing.print_leaderboard)
    printing.print_line(f"Saved the model to {out}.")


def run_plan(options: Options) -> None:
    stack, out = create_estimator(options), options["out"]
    if options["overwrite"] and not out:
        raise SettingError("--overwrite needs --out.")
    with _connect_cluster(stack, options):
        plan = stack.plan(_get_files(options), **_get_roles(options))
    printing.print_plan(plan)
    if out:
        try:
            _check_model_destination(options, out)
            printing.print_line(f"fit would save the model to {out}.")
        except StorageError as error:
            printing.print_line(f"fit would refuse --out: {error}")


def run_predict(options: Options) -> None:
    stack, out = _load_model(options), options["out"]
    _apply_decision_options(stack, options)
    arguments = {
        name: options[name] for name in ("keep", "overwrite", "allow_empty", "interval", "reasons")
    }
    with _connect_cluster(stack, options):
        result = stack.predict_to_parquet(_get_files(options), out, **arguments)
    if options["as_json"]:
        printing.print_json(result)
    else:
        printing.print_scoring(result, out)


def run_evaluate(options: Options) -> None:
    stack = _load_model(options)
    _apply_decision_options(stack, options)
    arguments: Options = {"by": [*options["by"]], "interval": options["interval"]}
    with _connect_cluster(stack, options):
        result = stack.evaluate(_get_files(options), **_get_roles(options), **arguments)
    if options["as_json"]:
        printing.print_json(result.to_dict())
    else:
        printing.print_evaluation(result)


def run_refit(options: Options) -> None:
    stack, out = _load_model(options), options["out"] or options["model"]
    _check_model_destination(options, out)
    stack.set_params(checkpoint=options["checkpoint"])
    with _connect_cluster(stack, options):
        stack.refit(_get_files(options), **_get_roles(options)).save(out)
    printing.print_line(f"Saved the refitted model to {out}.")


def run_report(options: Options) -> None:
    _load_model(options).report(options["out"])
    printing.print_line(f"Wrote the report to {options['out']}.")


def run_demo(options: Options) -> None:
    out = options["out"]
    with nullcontext(out) if out else tempfile.TemporaryDirectory() as path:
        demo_data.prepare_directory(directory := Path(path))
        train, new, model, scores, report = (directory / name for name in demo_data.OUTPUTS)
        demo_data.write_deliveries(train, 10_000, file_count=4, seed=1)
        demo_data.write_deliveries(new, 5_000, file_count=4, seed=2)
        stack = StackingRegressor(list(demo_data.MODELS))
        with _connect_cluster(stack, options):
            stack.fit(Files(train, drop=[demo_data.KEY]), demo_data.TARGET, groups=demo_data.GROUP)
            stack.save(model)
            result = stack.predict_to_parquet(new, scores, [demo_data.KEY], overwrite=True)
            evaluation = stack.evaluate(new)
        print("\nDelivery times in minutes, out of fold, with each courier in one fold:")
        printing.print_leaderboard(stack.summary_)
        print("\nOn the deliveries of new couriers:")
        printing.print_evaluation(evaluation)
        print()
        printing.print_scoring(result, str(scores) if out else "a temporary directory")
        if out:
            stack.report(report)
            printing.print_line(f"Saved the model to {model} and its report to {report}.")
        else:
            print("Add --out DIR to keep the data, the model, the scores and a report.")


@contextmanager
def _connect_cluster(stack: BaseStack, options: Options) -> Iterator[None]:
    with options["cluster"].open_client() as client:
        stack.set_params(client=client, verbose=int(not options["quiet"]))
        yield


def _get_files(options: Options) -> Files:
    features, drop = options.get("feature") or None, options.get("drop", ())
    return Files(options["data"], options["filter"], features, drop)


def _get_roles(options: Options) -> Options:
    targets = TargetNames(options["target"]) or None
    return {"y": targets, "groups": options["group"], "sample_weight": options["weight"]}


def _load_model(options: Options) -> BaseStack:
    stack = load(options["model"], options["allow_pickle"], options["storage_option"])
    if options.get("columns"):
        stack._model.schema.require_columns(options["columns"], options["data"])
    return stack.set_params(storage_options=options["storage_option"])


def _apply_decision_options(stack: BaseStack, options: Options) -> None:
    """Set --threshold and check --interval, so that errors come before the cluster starts."""
    if options["interval"] is not None:
        require_intervals(stack._model, options["interval"], "--interval")
    if (threshold := options["threshold"]) is not None:
        if not isinstance(stack, StackingClassifier) or stack.task_.targets[0].n_classes != 2:
            raise SettingError("--threshold requires a model with two classes. Omit it.")
        if not 0 <= threshold <= 1:
            raise SettingError(f"--threshold must be from 0 to 1, not {threshold}.")
        stack.threshold_ = threshold


def _check_model_destination(options: Options, out: str) -> None:
    overwrite, storage = options["overwrite"], options["storage_option"]
    check_destination(out, overwrite=overwrite, inputs=[options["data"]], storage_options=storage)
