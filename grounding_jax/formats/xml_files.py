"""Reads XML files, with errors that name the file and the tag."""

import math
from pathlib import Path
from xml.etree import ElementTree

from grounding_jax.errors import GroundingError
from grounding_jax.io import files


def read_xml(path: Path) -> ElementTree.Element:
    try:
        with files.wrap_read_errors(path):
            return ElementTree.parse(path).getroot()
    except ElementTree.ParseError as error:
        raise GroundingError(f"{path}: not XML ({error})") from None
    except (ValueError, LookupError) as error:  # ElementTree supports few encodings.
        raise GroundingError(f"{path}: save it as UTF-8 ({error})") from None


def read_number(element: ElementTree.Element, tag: str, path: Path) -> float:
    try:
        if math.isfinite(value := float(element.findtext(tag, ""))):
            return value
    except ValueError:
        pass
    raise GroundingError(f"{path}: <{tag}> is missing, or is not a number")
