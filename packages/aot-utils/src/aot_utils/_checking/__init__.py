"""The checker. It uses neither the helpers nor `make_backend`, so that it can judge them too."""
