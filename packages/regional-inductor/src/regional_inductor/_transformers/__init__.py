"""Keeps what transformers does around a block from tying compiled code to that block."""
