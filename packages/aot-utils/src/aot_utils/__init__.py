"""Write a torch.compile backend, and check it against eager."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from ._checking.api import backend_tests, check_backend
from ._checking.results import BackendLoadError, Check, Report
from ._common._version import __version__

if TYPE_CHECKING:
    from ._backend.backend import Backend, make_backend
    from ._backend.fallbacks import Fallback, FallbackError, FallbackWarning
    from .calling import (
        call_func_at_runtime_with_args,
        get_autocast_states,
        make_boxed_compiler,
        make_boxed_func,
        normalize_as_list,
    )
    from .effects import is_with_effects, is_with_effects_op, unlift_tokens
    from .metadata import copy_fwd_metadata_to_bw_nodes
    from .mutation import (
        contain_metadata_mutation_ops,
        maybe_to_fresh_input,
        register_buffer_assignment_hook,
        root_module_when_exporting_non_strict,
    )
    from .structures import (
        KNOWN_TYPES,
        PytreeThunk,
        create_tree_flattened_fn,
        get_symint_hints,
        partial_flatten_asdict,
        strict_zip,
    )

__all__ = [
    "KNOWN_TYPES",
    "Backend",
    "BackendLoadError",
    "Check",
    "Fallback",
    "FallbackError",
    "FallbackWarning",
    "PytreeThunk",
    "Report",
    "__version__",
    "backend_tests",
    "call_func_at_runtime_with_args",
    "check_backend",
    "contain_metadata_mutation_ops",
    "copy_fwd_metadata_to_bw_nodes",
    "create_tree_flattened_fn",
    "get_autocast_states",
    "get_symint_hints",
    "is_with_effects",
    "is_with_effects_op",
    "make_backend",
    "make_boxed_compiler",
    "make_boxed_func",
    "maybe_to_fresh_input",
    "normalize_as_list",
    "partial_flatten_asdict",
    "register_buffer_assignment_hook",
    "root_module_when_exporting_non_strict",
    "strict_zip",
    "unlift_tokens",
]

_TOPICS = ("calling", "structures", "effects", "mutation", "metadata")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """What needs torch is imported on first use, so that the command starts without it."""
        if name in _TOPICS:
            return importlib.import_module(f"{__name__}.{name}")
        if name in __all__:
            for home in (*_TOPICS, "_backend.fallbacks", "_backend.backend"):
                module = importlib.import_module(f"{__name__}.{home}")
                if name in module.__all__:
                    globals()[name] = getattr(module, name)
                    return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, *_TOPICS]
