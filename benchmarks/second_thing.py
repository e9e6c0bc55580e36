"""Tags the relational expressions: those that name a second object, where a graph could help.

python -m benchmarks.second_thing IN.jsonl OUT.jsonl

`evaluate` and `sweep` then report them as a category. The shipped parser counts the objects.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

from grounding_jax.formats import annotations
from grounding_jax.runtime import prefetch
from grounding_jax.text.parser import parser

_CHUNK_SIZE = 512  # Records, whose sentences fill the parser's batches.


def _iter_tagged_records(path: Path) -> Iterator[annotations.Record]:
    parse = parser.load_parser(parser.SHIPPED)
    records = (line.parse_record() for line in annotations.iter_lines(path))
    for chunk in prefetch.iter_chunks(records, _CHUNK_SIZE):
        sentences = [
            sentence for record in chunk if record.split != "train" for sentence in record.sentences
        ]
        for sentence, parsed in zip(
            sentences, parse([sentence.text for sentence in sentences]), strict=True
        ):
            for phrase in sentence.effective_phrases:
                phrase.types = ["second thing" if len(parsed.decode_phrases()) > 1 else "one thing"]
        yield from chunk


def main() -> None:
    input_path, output_path = map(Path, sys.argv[1:])
    annotations.write_records(output_path, _iter_tagged_records(input_path))


if __name__ == "__main__":
    main()
