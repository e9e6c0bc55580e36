"""A tiny DGA with beliefs and the head for `find`, on features from files."""

from grounding_jax import load_config


def get_config():
    config = load_config("dga")
    config.candidates = "given"
    config.features.update(visual="file", detector_queries=False, text_encoder="", word_pairs=False)
    config.inputs.update(text="vocabulary", detector_logits=False, min_word_count=1)
    config.model.update(word_width=4, lstm_width=2, attention_width=2, box_width=2, memory_width=4)
    config.model.update(second_look=2, members=2, absent_odds=0.0)
    config.train.update(batch_size=8, steps=2, buckets=1)
    config.features.name_prompts = False
    return config
