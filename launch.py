"""`python launch.py` in a checkout is `grounding-jax` once installed."""

from grounding_jax.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
