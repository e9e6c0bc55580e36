"""The `serve` command, which starts the local web server."""

import importlib.util
from argparse import Namespace

from grounding_jax.cli import options
from grounding_jax.errors import GroundingError


def add_commands(commands: options.Subparsers) -> None:
    _add_serve_command(commands)


def _add_serve_command(commands: options.Subparsers) -> None:
    parser = options.add_command(commands, serve, "Open a local page on which to try a model.")
    parser.add_argument("--model", metavar="M", help=options.DEFAULT_MODEL_HELP)
    parser.add_argument("--port", type=int, default=8000, metavar="N", help="0 selects a free port")
    parser.add_argument(
        "--host", default="127.0.0.1", help="default: 127.0.0.1, local connections only"
    )
    options.add_detector_flag(parser)
    options.add_config_flag(parser)
    options.add_precision_flag(parser)


def serve(args: Namespace) -> None:
    if not all(map(importlib.util.find_spec, ["fastapi", "uvicorn"])):
        raise GroundingError("serve needs more packages: pip install 'grounding-jax[serve]'")
    from grounding_jax.server.run import run_server

    run_server(args.model, args.host, args.port, args.precision, args.detector)
