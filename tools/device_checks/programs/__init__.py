"""What the child processes run. The last line that each prints is its summary."""
