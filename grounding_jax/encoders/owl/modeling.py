"""OWL-ViT (Minderer et al., 2022) and OWLv2 (2023): detectors that predict one box per patch.

OWLv2 adds an objectness head, and pads an image to a square where OWL-ViT stretches it.
"""

from typing import Any, Self

from flax import nnx
from tokenizers import Tokenizer

from grounding_jax.config.schema import EncoderConfig
from grounding_jax.encoders import hf_configs, loading
from grounding_jax.encoders.base import Detector, Matcher
from grounding_jax.encoders.owl.head import OwlHead, OwlMatcher
from grounding_jax.encoders.owl.params import build_weight_name_map
from grounding_jax.encoders.owl.towers import ImageTower, TextTower
from grounding_jax.encoders.registry import register


@register("owlv2")
@register("owlvit")
class Owl(Detector):
    def __init__(self, config: Any, image_size: int, tokenizer: Tokenizer, rngs: nnx.Rngs) -> None:
        is_v2 = config.model_type == "owlv2"
        self.image = ImageTower(config.vision_config, image_size, pads=is_v2, rngs=rngs)
        self.text = TextTower(config.text_config, config.projection_dim, tokenizer, rngs)
        self.head = OwlHead(
            self.image.width, config.text_config.hidden_size, has_objectness=is_v2, rngs=rngs
        )

    @classmethod
    def load(cls, settings: EncoderConfig) -> Self:
        name, size = settings.name, settings.image_size
        config, tokenizer = hf_configs.load_config(name), hf_configs.load_tokenizer(name)
        return loading.load_weights(
            name,
            lambda rngs: cls(config, size, tokenizer, rngs),
            build_weight_name_map(config.model_type),
        )

    @classmethod
    def matcher(cls, settings: EncoderConfig) -> Matcher:
        return OwlMatcher()
