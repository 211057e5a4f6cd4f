"""What a traced interpreter runs at start-up. This folder goes on its PYTHONPATH."""
