"""Every private name of torch and torch_npu that the package uses is in this folder."""

from .._common.torch_version import check_torch

check_torch("npugraph-backend")
