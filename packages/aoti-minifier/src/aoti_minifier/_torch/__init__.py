"""Everything that imports torch, and so every use of its private names."""

from .._common.torch_version import check_torch

check_torch("aoti-minifier")
