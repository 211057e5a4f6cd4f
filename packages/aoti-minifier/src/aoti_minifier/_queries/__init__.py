"""Runs jobs in child processes, here or on an executor's workers, and reads their replies."""
