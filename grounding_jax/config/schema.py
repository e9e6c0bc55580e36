"""The pydantic schema that validates a config. configs/base.py documents the fields."""

import functools
import operator
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from grounding_jax.errors import GroundingError
from grounding_jax.io import validation
from grounding_jax.text import spans

Fraction = Annotated[float, pydantic.Field(ge=0, lt=1)]
ImageSize = Annotated[int, pydantic.Field(ge=32, le=2048)]
# An encoder's input. "crops" is for reranking: only the regions that a model selects are encoded.
EncoderInputType = Literal["photo", "words", "crops"]
FeatureSetName = Annotated[str, pydantic.Field(pattern=r"^[a-z][a-z0-9_]*$")]

_BUILT_IN_FEATURE_SETS = {"detector", "resnet", "encoder", "file", "none", "vocabulary"}


class EncoderConfig(validation.StrictModel):
    name: str  # A directory, a Hugging Face repository, or the name of a registered class.
    reads: EncoderInputType = "photo"
    image_size: ImageSize = 224


class NamePromptFilter(validation.StrictModel):
    """Selects the phrases that a stored model sends to its detector. Only `migrations` sets it."""

    most_words: PositiveInt
    without: tuple[str, ...]

    def matches_phrase(self, phrase: str) -> bool:
        words = spans.split_words(phrase)
        return 0 < len(words) <= self.most_words and set(words).isdisjoint(self.without)


# Inference looks these up for each image, and validation is slow.
_get_encoder_config = functools.cache(EncoderConfig)


class FeatureConfig(validation.StrictModel):
    """Feature extraction by the frozen encoders. Both prepared data and models store it."""

    detector: str
    image_size: ImageSize
    regions: PositiveInt
    detector_queries: bool
    visual: str
    resnet: str
    resnet_image_size: ImageSize
    text_encoder: str
    encoders: dict[FeatureSetName, EncoderConfig] = pydantic.Field(default_factory=dict)
    finalists: PositiveInt = 4
    from_labels: bool = False
    mirror: bool = False
    bfloat16: bool = False
    word_pairs: bool = False
    word_prompts: bool = False
    name_prompts: NamePromptFilter | Literal[False] = False
    # Omitted at their defaults, so that the hashes of existing datasets and models do not change.
    patches: str = pydantic.Field(default="", exclude_if=operator.not_)
    prompts_only: bool = pydantic.Field(default=False, exclude_if=operator.not_)

    @pydantic.model_validator(mode="after")
    def _check_feature_set_names(self) -> Self:
        if reserved_names := _BUILT_IN_FEATURE_SETS & self.encoders.keys():
            raise ValueError(f"encoders: {min(reserved_names)!r} is the name of a built-in set")
        if self.visual not in (valid_names := ["detector", "file", "none", *self.pooled_set_names]):
            hint = validation.format_suggestion(self.visual, [*valid_names, "resnet"])
            raise ValueError(f"visual: no set of region features is named {self.visual!r}{hint}")
        if self.patches and self.patches not in self.encoders.keys() & self.image_encoder_names:
            raise ValueError(f"patches: `encoders` has no image encoder named {self.patches!r}")
        if self.prompts_only and not self.word_prompts:
            raise ValueError("prompts_only needs word_prompts")
        return self

    @property
    def image_encoder_names(self) -> list[str]:
        """The encoders, other than the detector, that read the whole image."""
        return list(self.get_encoder_configs("photo"))

    @property
    def pooled_set_names(self) -> list[str]:
        """The image encoders whose feature maps are pooled over each region."""
        return [name for name in self.image_encoder_names if name != self.patches]

    @property
    def detector_settings(self) -> EncoderConfig:
        return EncoderConfig(name=self.detector, image_size=self.image_size)

    def get_encoder_configs(self, input_type: EncoderInputType) -> dict[str, EncoderConfig]:
        """Returns the non-detector encoders that read `input_type`, by feature set name."""
        configs = dict(self.encoders)
        if self.visual == "resnet":
            configs["resnet"] = _get_encoder_config(
                name=self.resnet, image_size=self.resnet_image_size
            )
        if self.text_encoder:
            configs["encoder"] = _get_encoder_config(name=self.text_encoder, reads="words")
        return {
            name: configs[name] for name in sorted(configs) if configs[name].reads == input_type
        }

    @property
    def max_image_size(self) -> int:
        """The largest input resolution of any image encoder, in pixels per side."""
        return max(
            [
                self.image_size,
                *(encoder.image_size for encoder in self.get_encoder_configs("photo").values()),
            ]
        )

    def check_image_features_compatible(
        self, stored: "FeatureConfig", source_name: str, *, detected: bool
    ) -> None:
        """Checks that data extracted with `stored` has all the image features of this config.

        Args:
            stored: The config with which the data was extracted.
            source_name: The name of the data in the error message.
            detected: Whether the candidate regions come from the detector.

        Raises:
            GroundingError: A field that affects those features differs between the configs.
        """
        field_names = ["visual"] if self.visual not in ("none", *self.encoders) else []
        if self.visual == "resnet":
            field_names += ["resnet", "resnet_image_size"]
        if detected or self.detector_queries or self.visual == "detector":
            field_names += ["detector", "image_size"]
        field_names += ["detector_queries"] if self.detector_queries else []
        field_names += ["patches"] if self.patches or stored.patches in self.encoders else []
        value_pairs = {name: (getattr(stored, name), getattr(self, name)) for name in field_names}
        for name in self.encoders.keys() & self.get_encoder_configs("photo"):
            value_pairs[f"encoders.{name}"] = stored.encoders.get(name), self.encoders[name]
        for name, (actual, expected) in value_pairs.items():
            if actual != expected:
                raise GroundingError(
                    f"{source_name} was made with features.{name} = {actual!r}, "
                    f"and the model needs {expected!r}"
                )

    def can_reuse_text_features(self, stored: "FeatureConfig") -> bool:
        """Returns whether text and reranking features extracted with `stored` suit this config."""
        queries_match = (
            self.word_pairs == stored.word_pairs and self.word_prompts <= stored.word_prompts
        )
        queries_match &= self.prompts_only >= stored.prompts_only
        queries_match &= self.name_prompts in (False, stored.name_prompts)
        input_types: list[EncoderInputType] = ["words", "crops"]
        return (
            (queries_match or not self.detector_queries)
            and all(
                self.get_encoder_configs(input_type).items()
                <= stored.get_encoder_configs(input_type).items()
                for input_type in input_types
            )
            and (self.finalists == stored.finalists or not self.get_encoder_configs("crops"))
        )


class InputConfig(validation.StrictModel):
    """Selects the features that a batch contains."""

    regions: PositiveInt
    region_edges: NonNegativeInt
    labels: bool
    detector_logits: bool
    parser: str
    text: str
    min_word_count: PositiveInt
    glove: str
    mentions: bool = False
    sets: bool = False
    caption_words: bool = False
    edges_apart: bool = False


def flatten_fields(fields: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens nested mappings into one dictionary with dotted keys."""
    flat_fields: dict[str, Any] = {}
    for name, value in fields.items():
        is_group = isinstance(value, Mapping)
        flat_fields |= (
            flatten_fields(value, f"{prefix}{name}.") if is_group else {prefix + name: value}
        )
    return flat_fields


class OptimizerConfig(validation.StrictModel):
    name: Literal["sgd", "adamw", "muon"]
    learning_rate: PositiveFloat
    schedule: Literal["constant", "one_cycle"]
    momentum: Fraction
    weight_decay: NonNegativeFloat
    clip_elements: NonNegativeFloat
    clip_norm: NonNegativeFloat
    only: str = ""
    warmup_steps: NonNegativeInt | None = None
    rate_multipliers: dict[str, NonNegativeFloat] = pydantic.Field(default_factory=dict)

    @pydantic.field_validator("rate_multipliers", mode="before")
    @classmethod
    def _flatten_rate_multipliers(cls, groups: Any) -> Any:
        """Flattens nested module paths, which arise because `ConfigDict` keys cannot hold dots."""
        return flatten_fields(groups) if isinstance(groups, Mapping) else groups


class TrainConfig(validation.StrictModel):
    batch_size: PositiveInt
    epochs: PositiveInt
    steps: PositiveInt | None
    accumulate: PositiveInt
    sentences_per_image: PositiveInt
    buckets: PositiveInt
    resident_gigabytes: NonNegativeFloat
    log_every: PositiveInt
    checkpoint_every: PositiveInt
    validate_every: PositiveInt | None
    validation_loss: bool = True
    weights: tuple[NonNegativeFloat, ...] | None = None
    best_on: str | None = None
    profile: tuple[PositiveInt, PositiveInt] | None = None
    steps_per_call: PositiveInt | None = None

    @pydantic.field_validator("weights", "profile", mode="before")
    @classmethod
    def _split_flag_value(cls, numbers: Any) -> Any:
        """Splits "3,1", and also "3:1" for `sweep --grid`, in which commas separate the runs."""
        return re.split("[,:]", numbers) if isinstance(numbers, str) else numbers

    @pydantic.model_validator(mode="after")
    def _check_weights_and_profile(self) -> Self:
        if self.weights is not None and not any(self.weights):
            raise ValueError(f"weights: at least one must be above 0; got {self.weights}")
        if self.profile and self.profile[0] > self.profile[1]:
            raise ValueError(f"profile: give the first step, and then the last; got {self.profile}")
        return self


class Config(validation.StrictModel):
    seed: Annotated[int, pydantic.Field(ge=0, lt=2**31)]
    parallel: Literal["jit", "pmap"]
    precision: Literal["auto", "float32", "bfloat16"]
    candidates: Literal["given", "detected"]
    init_from: str | None
    features: FeatureConfig
    inputs: InputConfig
    model: dict[str, Any]  # `name`, and the fields that the named model validates.
    optimizer: OptimizerConfig
    train: TrainConfig

    @pydantic.model_validator(mode="after")
    def _check_inputs_are_extracted(self) -> Self:
        inputs, features = self.inputs, self.features
        if (inputs.detector_logits or inputs.text == "detector") and not features.detector_queries:
            raise ValueError(
                "inputs.detector_logits and inputs.text = 'detector' need features.detector_queries"
            )
        if inputs.text == "encoder" and not features.text_encoder:
            raise ValueError("inputs.text = 'encoder' needs features.text_encoder")
        if inputs.text not in (
            valid_names := ["vocabulary", "detector", *features.get_encoder_configs("words")]
        ):
            hint = validation.format_suggestion(inputs.text, valid_names)
            raise ValueError(f"inputs.text: no set of word features is named {inputs.text!r}{hint}")
        if features.visual == "file" and self.candidates == "detected":
            raise ValueError("features.visual = 'file' needs candidates = 'given'")
        if inputs.glove and inputs.text != "vocabulary":
            raise ValueError("inputs.glove needs inputs.text = 'vocabulary'")
        return self
