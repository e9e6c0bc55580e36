"""Converts a CSV file of expressions to an annotation file. Copy it to convert a custom format.

python examples/convert_csv.py boxes.csv > photos.jsonl

The columns are image, split, text, x1, y1, x2 and y2. `grounding-jax check` then checks the result.
"""

import collections
import csv
import json
import sys
from pathlib import Path

COLUMNS = ("image", "split", "text", "x1", "y1", "x2", "y2")
SEPARATORS = ",;\t"  # Where a comma is the decimal mark, a spreadsheet saves with semicolons.

path = Path(sys.argv[1])
try:
    lines = path.read_text(encoding="utf-8-sig").splitlines(keepends=True)
except UnicodeDecodeError:
    sys.exit(f"{path}: not UTF-8 text; save it as CSV UTF-8")

# The header is the first line that names every column. A title may precede it.
headers = (
    (number, separator, [name.strip().lower() for name in cells])
    for number, line in enumerate(lines, 1)
    for separator in SEPARATORS
    for cells in csv.reader([line], delimiter=separator)
)
header = next((candidate for candidate in headers if set(COLUMNS) <= set(candidate[2])), None)
if header is None:
    sys.exit(f"{path}: no line names all of the columns {', '.join(COLUMNS)}")
header_line_number, separator, names = header

sentences = collections.defaultdict(list)
rows = csv.DictReader(lines[header_line_number:], names, restval="", delimiter=separator)
for row in rows:
    image, split, text, *coordinates = (row[name].strip() for name in COLUMNS)
    location = f"{path}:{header_line_number + rows.line_num}"
    if image.lower().rstrip(":") in ("total", "sum") or not any([image, split, text, *coordinates]):
        continue
    if empty_columns := [name for name in COLUMNS if not row[name].strip()]:
        sys.exit(f"{location}: {empty_columns[0]} is empty")
    try:
        box = [float(x if separator == "," else x.replace(",", ".")) for x in coordinates]
    except ValueError:
        sys.exit(f"{location}: x1, y1, x2 and y2 must be numbers, and are {coordinates}")
    phrase = {"span": [0, len(text)], "boxes": [box]}
    sentences[image, split].append({"text": text, "phrases": [phrase]})

for (image, split), image_sentences in sentences.items():
    print(json.dumps({"id": image, "image": image, "split": split, "sentences": image_sentences}))
