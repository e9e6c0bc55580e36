from grounding_jax import load_config


def get_config():
    config = load_config("dign_paper")
    config.features.update(visual="file", detector_queries=False, text_encoder="")
    config.inputs.update(text="vocabulary", region_edges=20, parser="")
    config.model.update(width=8, motifs=2, heads=2, feedforward=4, second_look=2)
    config.train.update(steps=2, batch_size=4, buckets=1)
    return config
