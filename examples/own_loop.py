"""Fine-tunes DGA on one expression and box in one image, in a custom optax training loop.

python examples/own_loop.py examples/astronaut.jpg "my souvenir" 356 0 464 288 --out tuned
"""

import argparse

import jax
import optax
from flax import nnx

from grounding_jax import Grounder, models

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image")
parser.add_argument("expression")
parser.add_argument("box", type=float, nargs=4, help="x1 y1 x2 y2, in pixels")
parser.add_argument("--model", default="dga")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--out", required=True, help="a new directory, which --model can then name")
args = parser.parse_args()

batch = Grounder.from_pretrained(args.model).batch(args.image, args.expression, targets=[args.box])
model = models.load(args.model)
optimizer = nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)


@nnx.jit
def train_step(
    model: models.Model, optimizer: nnx.Optimizer, batch: models.Batch, key: jax.Array
) -> jax.Array:
    loss, gradients = nnx.value_and_grad(lambda model: model.mean_loss(batch, key))(model)
    optimizer.update(model, gradients)
    return loss


for step in range(args.steps):
    print(f"step {step}: loss {train_step(model, optimizer, batch, jax.random.key(step)):.3f}")
model.save(args.out)
