"""Replaces the boxes of a COCO file from `label` by the ground truth of generated `shapes` images.

python examples/true_boxes.py SHAPES.jsonl ANNOTATIONS.json > CORRECTED.json
"""

import json
import sys
from pathlib import Path

truth_text, coco_text = (Path(name).read_text("utf-8") for name in sys.argv[1:])
regions = {
    Path(record["image"]).name: record["regions"]
    for record in map(json.loads, truth_text.splitlines())
}
dataset = json.loads(coco_text)
category_ids = {category["name"]: category["id"] for category in dataset["categories"]}
dataset["annotations"] = []
for image in dataset["images"]:
    for region in regions[image["file_name"]]:
        x1, y1, x2, y2 = region["box"]
        dataset["annotations"].append(
            {
                "id": len(dataset["annotations"]) + 1,
                "image_id": image["id"],
                "category_id": category_ids[region["label"].split()[-1]],
                "bbox": [x1, y1, x2 - x1, y2 - y1],
            }
        )
print(json.dumps(dataset))
