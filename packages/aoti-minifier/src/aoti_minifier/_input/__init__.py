"""Turns what a user gives into a case."""
