"""inductor-trace beside TORCH_COMPILE_DEBUG and tlparse."""
