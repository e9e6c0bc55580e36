"""Encodes one image once, and grounds several expressions in it in one batch.

python examples/ask_many.py examples/astronaut.jpg "the flag" "the rocket on the right"
"""

import argparse

from grounding_jax import Grounder

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image")
parser.add_argument("expressions", nargs="+")
parser.add_argument("--model")
args = parser.parse_args()

grounder = Grounder.from_pretrained(args.model)
scene = grounder.encode(args.image)
for [grounding] in grounder.ground(scene, args.expressions):
    print(f"{grounding.score:.2f}  {grounding.box}  {grounding.label}")
