"""`python -m data_prep` in a checkout is `grounding-jax-convert` once installed."""

from .cli import main

raise SystemExit(main())
