"""Running tasks and reading input, on a Dask cluster or on threads of the calling process."""
