"""The built-in models of large tables, which train in stages: a map over shards, then a sum."""
