"""The `train-parser` and `evaluate-parser` commands, for the caption parser."""

import json
from argparse import Namespace
from pathlib import Path

from etils import epath

from grounding_jax.cli import options, reports
from grounding_jax.errors import GroundingError
from grounding_jax.io import files


def add_commands(commands: options.Subparsers) -> None:
    _add_train_parser_command(commands)
    _add_evaluate_parser_command(commands)


def _add_train_parser_command(commands: options.Subparsers) -> None:
    parser = options.add_command(
        commands, train_parser, "Train a parser on sentences with marked phrases."
    )
    parser.add_argument("annotations", type=Path, nargs="+", metavar="ANNOTATIONS.jsonl")
    parser.add_argument("--out", required=True, metavar="DIR")
    parser.add_argument("--epochs", type=int, default=3, metavar="N")
    parser.add_argument("--seed", type=int, default=0, metavar="N")


def train_parser(args: Namespace) -> None:
    from grounding_jax.evaluation.parsing import load_annotated_sentences
    from grounding_jax.runtime.compilation import enable_compilation_cache
    from grounding_jax.training.parser import fit_parser

    if args.epochs < 1 or not 0 <= args.seed < 2**31:
        raise GroundingError("--epochs must be 1 or more, and --seed from 0 to 2147483647")
    files.check_empty_directory(output_directory := epath.Path(args.out))
    enable_compilation_cache()
    fit_parser(
        load_annotated_sentences(args.annotations, "train"), epochs=args.epochs, seed=args.seed
    ).save(output_directory)


def _add_evaluate_parser_command(commands: options.Subparsers) -> None:
    parser = options.add_command(commands, evaluate_parser, "Score a parser on a split.")
    parser.add_argument("annotations", type=Path, metavar="ANNOTATIONS.jsonl")
    parser.add_argument("--split", required=True, metavar="NAME")
    parser.add_argument("--parser", default="shipped", metavar="DIR")
    parser.add_argument("--json", action="store_true", help="print JSON")


def evaluate_parser(args: Namespace) -> None:
    from grounding_jax.evaluation.parsing import load_annotated_sentences, score_parser
    from grounding_jax.runtime.compilation import enable_compilation_cache
    from grounding_jax.text.parser import parser

    enable_compilation_cache()
    report = score_parser(
        parser.load_parser(args.parser), load_annotated_sentences([args.annotations], args.split)
    )
    if args.json:
        print(json.dumps(report))
    else:
        reports.print_parser_report(report)
