"""Delta and Iceberg tables. Their libraries read the metadata, and the Parquet reader the rows."""
