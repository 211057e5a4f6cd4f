"""The commands and public functions. Each is a short composition of the other folders."""
