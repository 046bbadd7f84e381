"""The command line's local cluster, and the page on Dask's dashboard."""
