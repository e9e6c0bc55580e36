"""The entry point of the `grounding-jax` command."""

import atexit
import gc
import signal
from collections.abc import Sequence

from grounding_jax.cli import arguments
from grounding_jax.io import console, ownership
from grounding_jax.runtime import allocator

# The flags that name each command's outputs. A command whose outputs may be shared between hosts
# or shards claims them itself.
_OUTPUT_FLAGS = {
    "ground": ("draw", "explain"),
    "find": ("draw",),
    "check": ("sheet",),
    "evaluate": ("report",),
    "export": ("out",),
    "teach": ("out",),
    "train-parser": ("out",),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv` (default: `sys.argv[1:]`), and returns its exit status."""
    args = arguments.parse_arguments(argv)
    gc.set_threshold(100_000)  # At the default, garbage collection takes 10% of `ground`.
    atexit.register(gc.freeze)  # The collections at exit would take another 10%.
    if args.command in ("train", "sweep", "ground", "find", "predict", "label", "teach"):
        allocator.retain_freed_memory()

    def run_selected_command() -> int:
        from grounding_jax.config.loading import load_config

        output_paths = (getattr(args, flag) for flag in _OUTPUT_FLAGS.get(args.command, ()))
        with ownership.claim_outputs(*output_paths):
            for path in vars(args).get("registers") or ():
                load_config(path)
            is_finished = args.run(args)
        return 128 + signal.SIGTERM if is_finished is False else 0

    return console.run_command(run_selected_command)
