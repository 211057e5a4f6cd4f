"""What a user gets: the output folder, the bug report and the text on the terminal."""
