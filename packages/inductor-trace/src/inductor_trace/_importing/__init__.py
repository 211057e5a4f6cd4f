"""Turn `TORCH_TRACE` logs into a trace, without torch. Nothing in a log is run or trusted."""
