"""Small models of common architectures, through a backend."""
