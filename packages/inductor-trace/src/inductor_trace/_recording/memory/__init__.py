"""Find the peak of memory and the lines that hold it, for `--memory`."""
