"""Adapts torch: exporting, compiling and judging, and the private names that these need."""

from .._common.torch_version import check_torch

check_torch("aoti-minifier")
