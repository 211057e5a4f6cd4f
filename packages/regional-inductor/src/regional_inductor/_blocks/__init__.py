"""`compile(model)`: find repeated blocks, and let them share compiled code."""
