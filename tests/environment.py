"""Settings that save CPU time in every process that the tests start."""

IDLE_SETTINGS = {
    # Idle OpenMP and OpenBLAS threads sleep instead of spinning on a core that another test needs.
    "OMP_WAIT_POLICY": "passive",
    "OPENBLAS_THREAD_TIMEOUT": "4",
    # Dask's diagnostics take a tenth of a core per idle cluster. tests/deploy runs with them.
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "500ms",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "2s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__DISK": "False",
}
