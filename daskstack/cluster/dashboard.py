"""The ``/daskstack`` page of a scheduler that preloads this module, or lists it as an HTTP route.

Clients log their progress as scheduler events, which every scheduler accepts into a bounded log,
with or without this page. The scheduler imports this module, so it must not import ML libraries.
"""

from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from distributed import Client, Scheduler
from distributed.http.utils import RequestHandler
from distributed.metrics import time
from tornado.web import Application

from daskstack.progress import Progress, poll_progress
from daskstack.templates import render_template

TOPIC = "daskstack-progress"
_PUBLISH_INTERVAL_SECONDS = 1.0
_STALE_AFTER_SECONDS = 30
_MAX_INACTIVE_JOBS = 8


def publish_progress(client: Client) -> AbstractContextManager[None]:
    """Send the scheduler the progress of the jobs that this thread runs in the context."""

    def log_progress(progress: Progress) -> None:
        # The job itself reports connection errors.
        with suppress(Exception):
            client.log_event(TOPIC, [progress.id, progress.to_json()])

    return poll_progress(lambda: nullcontext(log_progress), _PUBLISH_INTERVAL_SECONDS)


def _list_jobs(scheduler: Scheduler) -> list[tuple[Progress, float]]:
    """Return running jobs, then inactive ones, each with its last event's age if it is stale."""
    latest = {job: (timestamp, state) for timestamp, (job, state) in scheduler.get_events(TOPIC)}
    running, inactive = [], []
    for timestamp, state in reversed(latest.values()):
        progress, age = Progress.from_json(state), time() - timestamp
        if progress.is_finished:
            inactive.append((progress, 0.0))
        elif age > _STALE_AFTER_SECONDS:
            inactive.append((progress, age))
        else:
            running.append((progress, 0.0))
    return running + inactive[:_MAX_INACTIVE_JOBS]


class _DashboardHandler(RequestHandler):
    def get(self) -> None:
        scheduler = self.server
        counts = {"worker_count": len(scheduler.workers), "thread_count": scheduler.total_nthreads}
        self.set_header("Cache-Control", "no-store")
        self.write(render_template("dashboard.html", jobs=_list_jobs(scheduler), **counts))


routes: list[tuple[str, type, dict[str, Any]]] = [("daskstack", _DashboardHandler, {})]


def dask_setup(scheduler: Scheduler) -> None:
    """Add the page to a scheduler. ``dask scheduler --preload`` calls this function."""
    # The pattern allows any --dashboard-prefix. Dask's own routes take precedence.
    route = r".*/daskstack", _DashboardHandler, {"dask_server": scheduler}
    scheduler.http_application.add_application(Application([route]))
