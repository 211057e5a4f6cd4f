"""The hooks in torch's compiler, and what they read from it.

Torch's compiler modules are imported inside functions. Those run during a compile, when the
modules are loaded already, so tracing leaves the program's order of imports alone.
"""
