"""Record the compiles of a running program. Only the two subfolders use torch's private names."""
