"""The parts of `tools/device_check.py`. Only those in `programs/` import torch."""
