"""Command startup: logging, signals, cheap checks, and imports overlapped with the fork server."""

import logging
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from daskstack.errors import DaskStackError, ModelFailedWarning, SettingError
from daskstack.formatting import escape_text
from daskstack.importing import import_without_gc
from daskstack.redaction import redact_credentials

log = logging.getLogger("daskstack")

_SINGLE_COLUMN_OPTIONS = ("group", "time", "fold_column", "weight")
_MULTI_COLUMN_OPTIONS = ("target", "space", "drop", "feature", "categorical", "keep", "by")


def run_action(name: str, options: dict[str, Any]) -> None:
    """Call ``actions.run_<name>`` with the options, plus ``cluster`` and maybe ``columns``."""
    with ExitStack() as contexts:
        contexts.enter_context(_log_to_stderr(options))
        # SIGTERM, as sent by a job scheduler, closes the local cluster just as Ctrl-C does.
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        contexts.callback(signal.signal, signal.SIGTERM, previous_handler)
        try:
            if "scheduler" in options:
                options = options | _prepare_cluster(options, contexts)
            getattr(import_without_gc("daskstack.cli.actions"), f"run_{name}")(options)
        except (DaskStackError, BrokenPipeError):
            raise
        except Exception:
            # The interpreter's own traceback would show credentials and control characters.
            text = redact_credentials(traceback.format_exc(), options.get("storage_option"))
            print(*map(escape_text, text.rstrip().split("\n")), sep="\n", file=sys.stderr)
            sys.exit(1)


def _prepare_cluster(options: dict[str, Any], contexts: ExitStack) -> dict[str, Any]:
    clusters = import_without_gc("daskstack.cluster.local_cluster")
    cluster = clusters.configure_cluster(
        options["scheduler"],
        options["workers"],
        options["memory_limit"],
        options["dashboard_address"],
    )
    columns = None
    if isinstance(cluster, clusters.ManagedLocalCluster):
        contexts.enter_context(import_without_gc("daskstack.cluster.fork_server").use_fork_server())
        # Connecting to a running cluster is cheap, so there the job's own checks suffice.
        if "data" in options:
            columns = _check_data_columns(options)
    return {"cluster": cluster, "columns": columns}


def _check_data_columns(options: dict[str, Any]) -> Sequence[str]:
    """Return the columns of DATA, after checking that they include all that the options name."""
    open_dataset = import_without_gc("daskstack.io").open_dataset
    dataset = open_dataset(options["data"], storage_options=options["storage_option"], columns=[])
    names = [options[key] for key in _SINGLE_COLUMN_OPTIONS if options.get(key) is not None]
    names += [name for key in _MULTI_COLUMN_OPTIONS for name in options.get(key, ())]
    import_without_gc("daskstack.data.partition").require_columns(names, dataset.columns)
    return dataset.columns


class _StderrHandler(logging.Handler):
    storage_options: dict[str, Any] | None = None

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        message = redact_credentials(self.format(record), self.storage_options)
        # Look up sys.stderr on each call: the live view replaces it to print above itself.
        print(prefix + escape_text(message), file=sys.stderr, flush=True)


@contextmanager
def _log_to_stderr(options: dict[str, Any]) -> Iterator[None]:
    if options.get("quiet") and options.get("verbose"):
        raise SettingError("--quiet and --verbose are mutually exclusive.")
    levels = {
        log: logging.WARNING if options.get("quiet") else logging.INFO,
        log.getChild("fits"): logging.NOTSET if options.get("verbose") else logging.WARNING,
    }
    with ExitStack() as contexts:
        for logger, level in levels.items():
            contexts.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        log.addHandler(handler := _StderrHandler())
        handler.storage_options = options.get("storage_option")
        contexts.callback(log.removeHandler, handler)
        contexts.enter_context(warnings.catch_warnings())
        warnings.simplefilter("always", ModelFailedWarning)
        warnings.showwarning = lambda message, *location: log.warning("%s", message)
        yield
