"""The `ground` and `find` commands, which run inference on one image."""

import contextlib
import json
from argparse import ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from grounding_jax.cli import options, reports


def add_commands(commands: options.Subparsers) -> None:
    _add_ground_command(commands)
    _add_find_command(commands)


def _add_ground_command(commands: options.Subparsers) -> None:
    parser = options.add_command(commands, ground, "Ground a text in one image.")
    parser.add_argument("image", type=Path)
    parser.add_argument("text", help="one referring expression, or with --caption a sentence")
    options.add_grounding_flags(parser)
    parser.add_argument("--threshold", type=float, metavar="T", help="omit boxes with lower scores")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--draw", type=Path, metavar="OUT.png", help="draw the boxes on the image")
    parser.add_argument(
        "--explain",
        type=Path,
        metavar="OUT.html",
        help="write an explanation: an HTML page, or with OUT.png a figure",
    )
    options.add_detector_flag(parser)
    options.add_config_flag(parser)


def ground(args: Namespace) -> None:
    from grounding_jax.api.grounder import Grounder
    from grounding_jax.io.images import load_image
    from grounding_jax.visualization import draw, explanation

    if args.draw:
        draw.get_image_format(args.draw)
    if args.explain:
        explanation.is_html_path(args.explain)
    image = load_image(args.image)
    grounder = Grounder.from_pretrained(args.model, detector=args.detector)
    query_arguments = {"text": args.text, "caption": args.caption, "threshold": args.threshold}
    scene = grounder.encode(image) if args.explain else image
    predictions = grounder.ground(scene, **query_arguments, top_k=args.top_k)
    if args.explain:
        grounder.explain(scene, **query_arguments, top_k=max(args.top_k, 3)).save(args.explain)
    _output_groundings(predictions, image, args)


def _add_find_command(commands: options.Subparsers) -> None:
    parser = options.add_command(
        commands, find, "Find every object that matches a text in one image: none, one or many."
    )
    parser.add_argument("image", type=Path)
    parser.add_argument(
        "text",
        nargs="*",
        help="several, or a list of names, compete for each object (default: the custom classes)",
    )
    parser.add_argument(
        "--like",
        type=_parse_exemplar,
        action="append",
        metavar="IMAGE:X1,Y1,X2,Y2",
        help="find objects similar to this box, in pixels; may be repeated",
    )
    options.add_detection_flags(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--draw", type=Path, metavar="OUT.png", help="draw the boxes on the image")
    options.add_detector_flag(parser)
    options.add_config_flag(parser)


def find(args: Namespace) -> None:
    from grounding_jax.api.grounder import Grounder
    from grounding_jax.io.images import load_image
    from grounding_jax.visualization import draw

    if args.draw:
        draw.get_image_format(args.draw)
    image = load_image(args.image)
    query_arguments: dict[str, Any] = {
        "threshold": args.threshold,
        "tile": args.tile,
        "masks": args.masks,
    }
    if args.like:
        exemplar_images = {path: load_image(path) for path, _ in args.like if path != args.image}
        query_arguments["like"] = [
            (exemplar_images.get(path, image), box) for path, box in args.like
        ]
    if args.text:
        query_arguments |= (
            {"text": args.text[0]}
            if len(args.text) == 1
            else {"classes": _split_class_lists(args.text)}
        )
    _output_groundings(
        Grounder.from_pretrained(args.model, detector=args.detector).find(image, **query_arguments),
        image,
        args,
    )


def _parse_exemplar(value: str) -> tuple[Path, list[float]]:
    path, _, coordinates = value.rpartition(":")
    with contextlib.suppress(ValueError):
        x1, y1, x2, y2 = map(float, coordinates.strip("[]() ").split(","))
        if path:
            return Path(path), [x1, y1, x2, y2]
    raise ArgumentTypeError(f"{value!r} is not an image and a box, such as cells.jpg:40,60,120,150")


def _output_groundings(predictions: Any, image: Any, args: Namespace) -> None:
    from grounding_jax.results import serialize_grounding
    from grounding_jax.visualization import draw, groundings

    if args.draw:
        draw.save_image(groundings.draw_groundings(image, predictions), args.draw)
    if args.json:
        print(json.dumps(list(map(serialize_grounding, predictions))))
    else:
        reports.print_groundings(predictions)


def _split_class_lists(texts: list[str]) -> list[str]:
    """Returns the class names in `texts`, each of which may itself be a list of names."""
    from grounding_jax.text import class_lists

    return [text[slice(*span)] for text in texts for span in class_lists.split_class_list(text)]
