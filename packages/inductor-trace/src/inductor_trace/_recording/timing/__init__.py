"""Time kernel calls, for `--profile`."""
