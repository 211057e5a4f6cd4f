"""Facts about operators, tensors and graphs, and which of them can be recorded."""
