"""Pipeline parallelism for an unmodified model: trace it, measure it, cut it, and run it."""
