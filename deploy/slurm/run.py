"""Run a daskstack command on SLURM workers.

    python deploy/slurm/run.py --jobs 8 fit flights/ --target arr_delay --out model/

Your site's queue, account and network interface belong in ~/.config/dask/jobqueue.yaml.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import dask
from dask_jobqueue import SLURMCluster
from distributed import Security

import daskstack.cli

ROUTES_KEY = "distributed.scheduler.http.routes"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--jobs", type=int, default=4, help="SLURM jobs, with one worker each")
    parser.add_argument("--cores", type=int, default=8, help="cores per job")
    parser.add_argument("--memory", default="32GB", help="memory per job")
    parser.add_argument("--hours", type=int, default=4, help="wall time per job")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="arguments of `daskstack`")
    options = parser.parse_args()
    if not options.command:
        parser.error("missing daskstack command, for example: fit DATA --target COL --out MODEL")
    return options


def start_cluster(
    options: argparse.Namespace, security: Security, key_directory: str
) -> SLURMCluster:
    dask.config.set({ROUTES_KEY: [*dask.config.get(ROUTES_KEY), "daskstack.cluster.dashboard"]})
    cluster = SLURMCluster(
        cores=options.cores,
        memory=options.memory,
        processes=1,  # a model trains in one process, which should have all the job's memory
        walltime=f"{options.hours}:00:00",
        worker_extra_args=[
            # Retire before the wall time, so that results move to other workers.
            f"--lifetime={options.hours * 60 - 10}m",
            "--lifetime-stagger=4m",
            "--dashboard-address=127.0.0.1:0",
        ],
        scheduler_options={"dashboard_address": "127.0.0.1:8787"},
        security=security,
        shared_temp_directory=key_directory,
    )
    # Unlike `scale`, this replaces the workers that retire.
    cluster.adapt(minimum_jobs=options.jobs, maximum_jobs=options.jobs)
    return cluster


def main() -> None:
    options = parse_arguments()
    # Other users share the nodes' network, so the cluster accepts only this run's certificate.
    security = Security.temporary()
    with (
        # The nodes read the key from a file, which dask-jobqueue does not delete.
        tempfile.TemporaryDirectory(prefix=".daskstack-keys-", dir=Path.home()) as key_directory,
        start_cluster(options, security, key_directory) as cluster,
    ):
        dask.config.set(
            {
                "scheduler-address": cluster.scheduler_address,
                "distributed.comm.tls.ca-file": security.tls_ca_file,
                "distributed.comm.tls.client.cert": security.tls_client_cert,
                "distributed.comm.tls.client.key": security.tls_client_key,
            }
        )
        sys.argv[1:] = options.command
        daskstack.cli.main()


if __name__ == "__main__":
    main()
