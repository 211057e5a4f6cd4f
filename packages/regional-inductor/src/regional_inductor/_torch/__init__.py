"""Every private torch name that the package uses, and every difference between versions."""

from .._common.torch_version import check_torch

check_torch("regional-inductor")
