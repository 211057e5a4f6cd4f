"""The CPU driver: run once and trace -> simplify -> choose kernels -> plan memory -> a loop."""
