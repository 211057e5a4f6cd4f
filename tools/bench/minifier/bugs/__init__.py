"""Plain programs that each run into one real bug of torch 2.13.0 on the CPU."""
