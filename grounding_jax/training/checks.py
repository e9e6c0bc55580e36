"""Rejects config settings that a run would record but that would not affect its training."""

from collections.abc import Collection, Sequence

from grounding_jax.config.schema import Config
from grounding_jax.data import mixture
from grounding_jax.data.store import Dataset
from grounding_jax.errors import GroundingError


def check_settings_take_effect(
    config: Config, datasets: Sequence[Dataset], overridden_fields: Collection[str]
) -> None:
    """Raises `GroundingError` for a setting that has no effect with this config and `datasets`.

    `overridden_fields` names the fields set by a flag or a variant. Region counts that come from
    the config itself are accepted, because they also apply to inference on new images.
    """
    datasets = [
        x
        for x in mixture.select_training_datasets(datasets, config.train.weights)
        if "train" in x.splits
    ]
    for name in ("mirror", "from_labels", "regions") if datasets else ():
        field, configured_value = f"features.{name}", getattr(config.features, name)
        prepared_values = [getattr(dataset.manifest.features, name) for dataset in datasets]
        if configured_value not in prepared_values and (
            field in overridden_fields or configured_value is True
        ):
            raise GroundingError(
                f"{field} = {configured_value} would have no effect: "
                f"{datasets[0].directory} was prepared with {prepared_values[0]}. "
                f"Pass it to `prepare`, or omit it"
            )
    outlines = (outline for dataset in datasets for outline in dataset.iter_outlines("train"))
    if datasets and "inputs.regions" in overridden_fields and not any(x.detected for x in outlines):
        raise GroundingError(
            f"inputs.regions would have no effect: it limits detected regions, and those of "
            f"{datasets[0].directory} are given. Omit it"
        )
    if "train.epochs" in overridden_fields and config.train.steps:
        raise GroundingError(
            f"train.epochs would have no effect beside train.steps = {config.train.steps}; "
            f"omit it, or set train.steps to None"
        )
