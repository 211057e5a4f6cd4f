"""`capture`: trace a function once, guard the Python state that it read, and replay it."""
