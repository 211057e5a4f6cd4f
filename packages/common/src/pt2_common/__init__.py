"""Code shared by the packages of the toolkit. Each gets a private copy, so none shares state."""
