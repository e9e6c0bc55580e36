"""Runs commands in one process: `python -m tests.worker '[["train", ...], ...]'`.

A command may also name a function, as `module:function`, and its arguments.
"""

import functools
import json
import pkgutil
import sys

from jaxlib import _jax

from grounding_jax.cli.main import main
from grounding_jax.runtime import hosts

if __name__ == "__main__":
    # By default, the CPU collectives listen on the address that the hostname resolves to.
    make_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    _jax.make_gloo_tcp_collectives = make_collectives
    hosts._HEARTBEAT_TIMEOUT_SECONDS = 15
    for command in json.loads(sys.argv[1]):
        if ":" in command[0]:
            pkgutil.resolve_name(command[0])(*command[1:])
        elif exit_code := main(command):
            sys.exit(exit_code)
