"""The benchmark of npugraph-backend."""
