"""aot-utils' main job: a backend made of one function."""

from aot_utils import make_backend

as_traced = make_backend(lambda graph, inputs: graph)
