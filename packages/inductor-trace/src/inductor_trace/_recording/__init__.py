"""The parts of recording that need no torch."""
