from grounding_jax import load_config


def get_config():
    config = load_config("dga_labels")
    config.features.visual = "file"
    config.model.update(word_width=4, lstm_width=2, attention_width=4, box_width=2, memory_width=4)
    config.train.update(steps=2, batch_size=4, buckets=1)
    return config
