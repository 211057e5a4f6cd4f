"""Race ways to run a model on its own calls, for `tune`."""
