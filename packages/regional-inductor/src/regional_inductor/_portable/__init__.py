"""Compiled blocks that go from one process to another: through a file, or from the background."""
