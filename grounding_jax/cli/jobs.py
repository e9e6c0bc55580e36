"""Setup shared by long-running and multi-host commands: engine loading and cluster joining."""

import contextlib
import functools
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any


def make_engine_loader(args: Namespace, *, captions: bool = True) -> Callable[[], Any]:
    """Returns a function that loads the engine, so a command can validate its inputs first."""
    from grounding_jax.inference.engine import Engine

    performance_options = {"precision": args.precision, "batch_size": args.batch_size}
    return functools.partial(
        Engine, args.model, captions=captions, detector=args.detector, **performance_options
    )


@contextlib.contextmanager
def join_hosts(
    args: Namespace, output_lock: AbstractContextManager[None], *, handles_sigterm: bool = False
) -> Iterator[None]:
    """Joins the cluster. The first host enters `output_lock` before any host continues.

    With `handles_sigterm`, the command handles SIGTERM itself.
    """
    from grounding_jax.runtime import hosts
    from grounding_jax.runtime.compilation import enable_compilation_cache

    enable_compilation_cache()
    with (
        hosts.join_cluster(args.distributed, args.coordinator, args.processes, args.process_index),
        contextlib.nullcontext() if handles_sigterm else hosts.propagate_sigterm(),
        output_lock if hosts.is_first_host() else contextlib.nullcontext(),
    ):
        hosts.wait_for_hosts()
        yield
        # Otherwise JAX terminates the first host five minutes after the others exit.
        hosts.wait_for_hosts()
