"""The data that all other folders share. Nothing here imports torch."""
