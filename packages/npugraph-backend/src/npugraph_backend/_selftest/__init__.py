"""The cases that every driver must pass, and a short benchmark."""
