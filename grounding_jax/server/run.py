"""Server entry point: binds the port, warms up the models, and runs uvicorn."""

import ipaddress
import logging
import socket

import uvicorn

from grounding_jax.api.grounder import Grounder
from grounding_jax.errors import GroundingError
from grounding_jax.server import app
from grounding_jax.server.warm_up import warm_up_in_background

log = logging.getLogger(__name__)


def run_server(
    model: str | None, host: str, port: int, precision: str, detector: str | None
) -> None:
    """Serves a model until the process is stopped.

    Args:
        model: The model to load, as in `Grounder.from_pretrained`.
        host: The address to listen on.
        port: The port to listen on, or 0 for any free port.
        precision: As in `Grounder.from_pretrained`.
        detector: As in `Grounder.from_pretrained`.

    Raises:
        GroundingError: If `host` and `port` cannot be bound.
    """
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise GroundingError(f"cannot listen on {host}, port {port}: {error}") from None
    with listener:
        address, port = listener.getsockname()[:2]
        loopback = ipaddress.ip_address(address).is_loopback
        grounder = Grounder.from_pretrained(model, precision=precision, detector=detector)
        config = uvicorn.Config(app.create_app(grounder, loopback=loopback), log_level="warning")
        if not loopback:
            log.warning("anyone who can reach %s can use this server: it has no password", host)
        log.info("warming up")
        with warm_up_in_background(grounder):
            print(f"Open http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
            uvicorn.Server(config).run([listener])
