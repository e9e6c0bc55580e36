"""Defaults for every field outside `model`. Other configs set only the fields that differ."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0
    config.parallel = "jit"  # Or "pmap".
    config.precision = "auto"  # Of matrix products: "bfloat16" where the hardware has it.
    config.candidates = "given"  # With "detected", `prepare` ignores the annotations' regions.
    config.init_from = None  # A model whose weights training starts from.

    # What `prepare` extracts. An encoder is a Hugging Face name, a directory or a registered name.
    features = config.features = ConfigDict()
    features.detector = "google/owlvit-base-patch32"  # An OWL-ViT, an OWLv2, or your own.
    features.image_size = 576
    features.bfloat16 = False  # For the detector and the text encoder. Under 1% off.
    features.regions = 100  # How many detected regions are kept.
    features.detector_queries = True  # Store what the detector needs to score any text.
    features.visual = "detector"  # Or "resnet", a set's name, "file" (records name it) or "none".
    features.resnet = "microsoft/resnet-50"
    features.resnet_image_size = 448
    features.text_encoder = ""  # Makes the set "encoder": a BERT, a MiniLM or a RoBERTa.
    # Any further encoders, each under the name of the set that it makes. docs/library.md has more.
    features.encoders = {}  # As in {"dino": {"name": "facebook/dinov2-small", "reads": "photo"}}.
    features.patches = ""  # One of those encoders, whose whole feature map is kept, unpooled.
    features.finalists = 4  # The maximum regions per phrase that a "crops" encoder reranks.
    features.word_pairs = False  # The detector reads pairs of words, in place of whole phrases.
    features.word_prompts = False  # It also reads "a photo of a" before each word and pair.
    features.prompts_only = False  # It reads those prompts, and no word or phrase without one.
    features.from_labels = False  # The labels of given regions replace the detector: no pixels.
    features.mirror = False  # Add each training image's horizontal flip; swap left and right.

    # The features that the model reads. These can change with no new `prepare`.
    inputs = config.inputs = ConfigDict()
    inputs.regions = 100  # How many detected regions are read. Given regions are all read.
    inputs.region_edges = 0
    inputs.edges_apart = False  # Half of the edges go to other objects, and none to a duplicate.
    inputs.labels = False
    inputs.detector_logits = False  # The detector's logit for each region and phrase or word.
    inputs.mentions = False  # For training: the other objects that an expression names.
    inputs.sets = False  # For training `find`: which of a phrase's boxes each region is.
    inputs.caption_words = False  # A model of phrases also gets all of the caption's words.
    inputs.parser = ""  # Gives phrase graphs and constituents: "shipped", or a directory.
    inputs.text = "detector"  # Its text tower, "encoder", a set's name, or a trained "vocabulary".
    inputs.min_word_count = 2  # Rarer words share one embedding.
    inputs.glove = ""  # A GloVe text file that the vocabulary starts from.

    config.model = ConfigDict()

    optimizer = config.optimizer = ConfigDict()
    optimizer.name = "adamw"  # Or "sgd"; or "muon", for hidden layers, with Adam for the rest.
    optimizer.learning_rate = 1e-3
    optimizer.schedule = "constant"  # Or "one_cycle": a warm-up, and then a cosine.
    optimizer.warmup_steps = None  # By default a tenth of the run for "one_cycle", or else none.
    optimizer.rate_multipliers = {}  # For parts of the model, as in {"words": 0.1}.
    optimizer.momentum = 0.9  # Adam's beta1.
    optimizer.weight_decay = 0.0
    optimizer.clip_elements = 0.0  # For both kinds of gradient clipping, 0 is off.
    optimizer.clip_norm = 0.0
    optimizer.only = ""  # Trains only the weights with this name prefix, such as "checker.".

    train = config.train = ConfigDict()
    train.batch_size = 32  # Sentences, over all devices.
    train.epochs = 6
    train.steps = None  # Overrides the epochs.
    train.weights = None  # Each dataset's sampling weight, as in (3, 1). By default its size.
    train.accumulate = 1  # Gradient accumulation: the microbatches per step on each device.
    train.sentences_per_image = 5  # At most this many go into a batch together, to share work.
    train.buckets = 4  # At most this many batch shapes, each of which is compiled once.
    train.resident_gigabytes = 4.0  # A split up to this size stays on each device.
    train.steps_per_call = None  # With such a split. By default 16 on an accelerator, 1 on a CPU.
    train.log_every = 100
    train.checkpoint_every = 1000
    train.validate_every = None  # By default, after each epoch.
    train.validation_loss = True  # Beside the accuracy. It takes a second pass over `val`.
    train.best_on = None  # The dataset whose `val` picks the best checkpoint. By default all do.
    train.profile = None  # The first and the last step to trace, as in (20, 25).
    return config
