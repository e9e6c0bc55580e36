"""The public Python API: `Grounder` and `pipeline`."""
