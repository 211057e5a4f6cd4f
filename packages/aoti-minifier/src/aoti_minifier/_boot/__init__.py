"""What a watched interpreter runs at start-up. This folder goes on its PYTHONPATH."""
