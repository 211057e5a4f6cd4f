"""Views of a trace. None of them imports torch."""
