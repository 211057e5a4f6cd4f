"""`region` and `backend="regional"`: compile marked parts of a traced graph."""
