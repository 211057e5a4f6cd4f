"""aoti-minifier beside torch's minifier. Run it as `python -m tools.bench.minifier`."""
