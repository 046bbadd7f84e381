"""Kill a worker or the command at random points of fit and predict, and compare the outputs.

    python -m benchmarks.soak [--rounds 50] [--seed 0]

Each kill follows the assignment of a randomly chosen task, after a short random delay. A killed
command is run again. Exits with 1 unless every round's output equals that of an uninterrupted run.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import threading
from collections import Counter
from dataclasses import dataclass
from enum import StrEnum, auto
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
import pandas as pd
from distributed.utils import get_mp_context

import daskstack
from daskstack import cli
from tests.killable_cluster import KillableCluster, start_killable_cluster

ROW_COUNT, FILE_COUNT = 6_000, 8
MAX_DELAY_SECONDS = 0.03
TIMEOUT_SECONDS, TIMEOUT_EXIT_CODE = 300, 124
JOBS = ("fit", "predict")
CONFIG = """
cv = 3

[[models.ridge.steps]]
class = "sklearn.preprocessing.OneHotEncoder"
params = { max_categories = 8, handle_unknown = "infrequent_if_exist" }

[[models.ridge.steps]]
class = "sklearn.linear_model.Ridge"

[models.trees]
class = "lightgbm.LGBMRegressor"
params = { n_estimators = 30, subsample = 0.7, subsample_freq = 1, random_state = 0 }
"""


class RoundStatus(StrEnum):
    SAME = auto()
    DIFFERENT = auto()
    FAILED = auto()


@dataclass(frozen=True)
class KillPoint:
    process: str  # "worker" or "command"
    task_number: int
    delay_seconds: float


def make_table(seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    size, shop = rng.normal(size=ROW_COUNT), rng.integers(6, size=ROW_COUNT)
    sales = size**2 + shop + rng.normal(size=ROW_COUNT)
    shops = np.array(list("abcdef"))[shop]
    return pd.DataFrame({"id": np.arange(ROW_COUNT), "size": size, "shop": shops, "sales": sales})


def run_cli(directory: Path, output_name: str, *arguments: str) -> None:
    os.chdir(directory)
    with open(f"{output_name}.log", "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.argv = ["daskstack", *arguments]
    cli.main()


class JobRunner:
    def __init__(self, directory: Path, cluster: KillableCluster) -> None:
        self.directory, self.cluster = directory, cluster
        (directory / "stack.toml").write_text(CONFIG)
        (directory / "rows").mkdir()
        for index, rows in make_table(0).groupby(np.arange(ROW_COUNT) * FILE_COUNT // ROW_COUNT):
            rows.to_parquet(directory / "rows" / f"part-{index}.parquet", index=False)

    def run(
        self, job: str, output_name: str, kill_point: KillPoint | None = None
    ) -> tuple[int, bool]:
        """Return the command's exit code, and whether a process was killed before it exited."""
        if job == "fit":
            arguments = ["rows", "--target=sales", "--drop=id", "--config=stack.toml"]
            arguments += ["--overwrite", f"--checkpoint={output_name}-checkpoint"]
        else:
            arguments = ["reference-fit", "rows", "--keep=id", "--allow-pickle"]
        arguments += [f"--out={output_name}", f"--scheduler={self.cluster.address}"]
        worker_killed = threading.Event()
        # Use the workers' fork server, since imports would otherwise take most of a round.
        process = get_mp_context().Process(
            target=run_cli, args=(self.directory, output_name, job, *arguments)
        )

        def kill_process(worker_address: str) -> None:
            if kill_point.process == "command":
                process.kill()
            elif not wait([process.sentinel], 0) and self.cluster.kill_worker(worker_address):
                worker_killed.set()

        def schedule_kill(worker_address: str) -> None:
            threading.Timer(kill_point.delay_seconds, kill_process, [worker_address]).start()

        if kill_point is None:
            self.cluster.trigger.set_trigger("", 0, None)
        else:
            self.cluster.trigger.set_trigger("", kill_point.task_number, schedule_kill)
        process.start()
        process.join(TIMEOUT_SECONDS)
        exit_code = TIMEOUT_EXIT_CODE if process.exitcode is None else process.exitcode
        process.kill()
        return exit_code, worker_killed.is_set() or exit_code == -signal.SIGKILL

    def read_output(self, job: str, output_name: str) -> dict[str, object]:
        """Return the job's user-visible output, in a form that compares exactly."""
        path = self.directory / output_name
        if job == "predict":
            names = sorted(file.name for file in path.iterdir() if file.is_file())
            report = json.loads((path / "_daskstack.json").read_text())["report"]
            return {"files": names, "report": report, "rows": pd.read_parquet(path).to_dict("list")}
        stack = daskstack.load(path, allow_pickle=True)
        return {
            "leaderboard": stack.leaderboard_[["loss", "weight", "status"]].to_csv(),
            "predictions": stack.predict(make_table(1)).tolist(),
        }

    def read_log(self, output_name: str) -> str:
        return (self.directory / f"{output_name}.log").read_text()


def run_soak(
    runner: JobRunner, round_count: int, seed: int
) -> Counter[tuple[str, str, RoundStatus]]:
    """Return the number of rounds by job, killed process and status."""
    rng, trigger = random.Random(seed), runner.cluster.trigger
    task_counts, expected = {}, {}
    for job in JOBS:
        exit_code, _ = runner.run(job, f"reference-{job}")
        if exit_code:
            sys.exit(runner.read_log(f"reference-{job}"))
        task_counts[job] = trigger.task_count
        expected[job] = runner.read_output(job, f"reference-{job}")
    counts: Counter[tuple[str, str, RoundStatus]] = Counter()
    attempt = 0
    while counts.total() < round_count:
        attempt += 1
        job, output_name = rng.choice(JOBS), f"attempt-{attempt}"
        process = rng.choice(["worker", "command"])
        task_number, delay = rng.randint(1, task_counts[job]), rng.uniform(0, MAX_DELAY_SECONDS)
        exit_code, was_killed = runner.run(job, output_name, KillPoint(process, task_number, delay))
        task_name = trigger.triggered_by
        if not was_killed and not exit_code:
            continue
        if exit_code == -signal.SIGKILL:
            exit_code, _ = runner.run(job, output_name)
        if exit_code:
            status = RoundStatus.FAILED
        elif runner.read_output(job, output_name) == expected[job]:
            status = RoundStatus.SAME
        else:
            status = RoundStatus.DIFFERENT
        counts[job, process, status] += 1
        print(f"{counts.total():3} {job}: {process} killed at {task_name}: {status}", flush=True)
        if status is not RoundStatus.SAME:
            print(runner.read_log(output_name), flush=True)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, start_killable_cluster() as cluster:
        counts = run_soak(JobRunner(Path(directory), cluster), options.rounds, options.seed)
    for (job, process, status), count in sorted(counts.items()):
        print(f"{job:8}{process:8}{status:10}{count:3}")
    sys.exit(any(status is not RoundStatus.SAME for _, _, status in counts))


if __name__ == "__main__":
    main()
