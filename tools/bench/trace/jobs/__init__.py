"""Six programs as users write them. Each prints the seconds of each of its three passes."""
