"""Renders the Jinja templates of `web/` as self-contained HTML pages."""

import base64
import functools
from typing import Any

import jinja2

from grounding_jax.visualization import draw


def render_template(
    template: str, data: dict[str, Any], package: str = __package__, **context: Any
) -> str:
    """Renders a template.

    Args:
        template: The template's file name.
        data: JSON-serialisable values for both the page's script and the template.
        package: The package whose `web/` directory has the template. The template may extend those
            of this package.
        **context: Further variables, for the template only.

    Returns:
        The page's HTML.
    """
    data = {"colours": draw.COLOURS, **data}
    return _get_jinja_environment(package).get_template(template).render(data=data, **context)


def encode_data_url(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


@functools.cache
def _get_jinja_environment(package: str) -> jinja2.Environment:
    loader = jinja2.ChoiceLoader(
        [jinja2.PackageLoader(name, "web") for name in (package, __package__)]
    )
    return jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
