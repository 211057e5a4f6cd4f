"""Guards as data: Python expressions about a call, each with the value that it must have."""
