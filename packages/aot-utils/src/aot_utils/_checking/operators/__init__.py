"""Each operator of torch's OpInfo database, through a backend."""
