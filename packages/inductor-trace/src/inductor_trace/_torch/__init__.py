"""Everything that knows torch's private names, and so every difference between its versions.

Torch's compiler modules are imported inside functions. Those run during a compile, when the
modules are loaded already, so tracing leaves the program's order of imports alone.
"""
