"""The command-line interface. JAX is imported only when a command runs, to keep `--help` fast."""
