"""A tiny DIGN with matched motifs, on features from files."""

from grounding_jax import load_config


def get_config():
    config = load_config("dign")
    config.features.update(visual="file", detector_queries=False, text_encoder="")
    config.inputs.update(text="vocabulary", detector_logits=False, parser="", min_word_count=1)
    config.model.update(width=4, motifs=2, heads=2, second_look=2, absent_odds=0)
    config.model.box_voting, config.optimizer.name = False, "adamw"
    config.train.update(batch_size=8, steps=2, buckets=1)
    return config
