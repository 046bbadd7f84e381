"""Schemas, partitions and blocks of rows. Independent of Dask and of the models."""
