"""The device-neutral core: cut a graph into pieces, and keep their recordings by shape."""
