"""Sums numbers on two workers that dask-jobqueue submits."""

import os

from dask_jobqueue import SLURMCluster
from distributed import Client

if __name__ == "__main__":
    options = {"host": "127.0.0.1", "dashboard_address": None}
    cluster = SLURMCluster(
        cores=1,
        memory="2GB",
        log_directory="logs",
        scheduler_options=options,
        worker_extra_args=["--host=127.0.0.1", "--no-dashboard"],
    )
    with cluster, Client(cluster) as client:
        cluster.scale(jobs=2)
        client.wait_for_workers(2)
        jobs = client.run(lambda: os.environ["SLURM_JOB_ID"])
        print(sorted(jobs.values()), client.submit(sum, range(100)).result())
