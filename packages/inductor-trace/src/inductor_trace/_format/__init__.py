"""The typed trace, and how it is stored in a folder."""
