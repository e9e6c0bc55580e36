"""Merges the weights of two models with the same steps, to add the second's namer to the first.

python recipes/join.py MODEL WITH_NAMER --out DIR

The namer and the other heads do not depend on each other, so it can be trained separately, with
no crops.
"""

import argparse

import numpy as np
from etils import epath

from grounding_jax.config import loading as configs
from grounding_jax.errors import GroundingError
from grounding_jax.io import console
from grounding_jax.models import storage
from grounding_jax.models.spec import ModelSpec
from grounding_jax.models.storage import TrainedModel


def join_models(model: TrainedModel, with_namer: TrainedModel) -> TrainedModel:
    """Returns `model` with the namer of `with_namer`, and with its number of candidate regions.

    Raises:
        GroundingError: A weight that both models have differs between them.
    """
    for name in sorted(model.weights.keys() & with_namer.weights.keys()):
        if not np.array_equal(model.weights[name], with_namer.weights[name]):
            raise GroundingError(f"the two models differ in {name}; start both from one run")
    namer_config = with_namer.spec.config
    overrides = {
        "model.namer": namer_config.model["namer"],
        "features.regions": namer_config.features.regions,
        "inputs.regions": namer_config.inputs.regions,
    }
    config = configs.apply_overrides(model.spec.config, overrides, "the namer's config")
    ids = {*model.spec.metadata.training_ids, *with_namer.spec.metadata.training_ids}
    joined = TrainedModel(
        ModelSpec(config, model.spec.metadata), model.weights | with_namer.weights
    )
    digests = {*model.spec.metadata.training_digests, *with_namer.spec.metadata.training_digests}
    return joined.replace_metadata(
        training_ids=sorted(ids, key=repr), training_digests=sorted(digests)
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("with_namer")
    parser.add_argument("--out", type=epath.Path, required=True)
    args = parser.parse_args()
    join_models(
        storage.load_trained_model(args.model), storage.load_trained_model(args.with_namer)
    ).export_model(args.out)
    return 0


if __name__ == "__main__":
    raise SystemExit(console.run_command(main))
