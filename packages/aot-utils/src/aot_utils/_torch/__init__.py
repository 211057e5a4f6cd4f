"""Every use of torch's private names, and every difference between its versions."""

from .._common.torch_version import check_torch

check_torch("aot-utils")
