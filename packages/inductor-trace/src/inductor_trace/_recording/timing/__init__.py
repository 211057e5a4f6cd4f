"""Time the whole run and its kernel calls, for `--profile`."""
