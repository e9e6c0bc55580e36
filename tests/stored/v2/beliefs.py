from grounding_jax import load_config


def get_config():
    config = load_config("dga")
    config.candidates = "given"
    config.features.update(visual="file", detector_queries=False, text_encoder="")
    config.inputs.update(text="vocabulary", detector_logits=False)
    config.model.update(word_width=4, lstm_width=2, attention_width=4, box_width=2, memory_width=4)
    config.model.update(second_look=2, absent_odds=0)
    config.train.update(steps=2, batch_size=4, buckets=1)
    config.inputs.sets, config.model.members = False, 0
    config.features.name_prompts = False
    return config
