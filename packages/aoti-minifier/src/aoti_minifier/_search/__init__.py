"""The search: passes propose smaller cases, and one oracle judges them."""
