"""What becomes of the checker's results: text, files, a page, and a comparison with a baseline."""
