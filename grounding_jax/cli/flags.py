"""The argument parser shared by `grounding-jax` and `grounding-jax-convert`."""

import argparse
from typing import Any

_SEEN_FLAGS_ATTRIBUTE = "flags_given"  # The namespace attribute that records the flags seen.


class StrictArgumentParser(argparse.ArgumentParser):
    """Rejects two different values for a single-valued flag. argparse would drop the first."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("action", None, _StoreOnceAction)


class _StoreOnceAction(argparse.Action):
    def __call__(
        self, parser: Any, namespace: Any, value: Any, option_string: str | None = None
    ) -> None:
        if (
            vars(namespace).setdefault(_SEEN_FLAGS_ATTRIBUTE, {}).setdefault(self.dest, value)
            != value
        ):
            raise argparse.ArgumentError(self, "is given twice, and takes one value")
        setattr(namespace, self.dest, value)
