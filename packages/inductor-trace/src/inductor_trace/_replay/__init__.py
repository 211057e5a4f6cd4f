"""Compile one stored graph again. Only `compile` and `rebuild` import torch."""
