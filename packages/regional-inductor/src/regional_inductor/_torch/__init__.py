"""Dynamo, AOTAutograd and Inductor, through their private names, in every supported version."""

from .._common.torch_version import check_torch

check_torch("regional-inductor")
