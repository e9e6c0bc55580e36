"""Runs the steps in order, and then the heads that check the last one's belief."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from grounding_jax.layers import geometry, masking
from grounding_jax.layers.linear import Linear
from grounding_jax.layers.recurrence import BiLSTM
from grounding_jax.layers.scaling import standardize_alignment
from grounding_jax.layers.training import TrainingContext, dropout, mix_word_embeddings
from grounding_jax.models.base import Model, RowLengths
from grounding_jax.models.batch import Batch, InputSizes, Regions
from grounding_jax.models.dga import words as word_vectors
from grounding_jax.models.heads.presence import PresenceHead
from grounding_jax.models.legacy.dga_beliefs import routing, supervision, trace
from grounding_jax.models.legacy.dga_beliefs.choice import Belief, Chooser, merge_copies
from grounding_jax.models.legacy.dga_beliefs.config import BeliefConfig
from grounding_jax.models.legacy.dga_beliefs.heads import checker, evidence, groups
from grounding_jax.models.legacy.dga_beliefs.heads.glance import Glance
from grounding_jax.models.legacy.dga_beliefs.heads.members import Members, with_detector
from grounding_jax.models.legacy.dga_beliefs.heads.namer import Namer
from grounding_jax.models.legacy.dga_beliefs.heads.translator import Translator
from grounding_jax.models.legacy.dga_beliefs.heads.verifier import Verdict, Verifier
from grounding_jax.models.legacy.dga_beliefs.objects import ObjectFinder, Objects, RegionEncoder
from grounding_jax.models.legacy.dga_beliefs.reading import NAME, Reader, Reading, open_steps
from grounding_jax.models.legacy.dga_beliefs.supervision import Mentions
from grounding_jax.models.losses import LossTerm
from grounding_jax.models.output import Output, postprocess_output
from grounding_jax.models.registry import register
from grounding_jax.ops import boxes as box_ops
from grounding_jax.results import Reasoning

# How many regions a step weighs. An anchor is seldom one of many, and a target often is.
_ANCHOR_SHORTLIST, _TARGET_SHORTLIST = 12, 24
# Trained with its description hidden this often, a step can go by the detector for a new noun.
_DESCRIPTION_DROPOUT = 0.15
_LEAST_ALIGNMENT = -15  # A word that fits nothing better than this fits nothing.
_LEAST_BELIEF = 1e-12  # Regions that have none rank after those that have any, by their fit.


@register("dga_beliefs")
class BeliefDga(Model):
    """Reads words as the paper's DGA does. Each step then holds a belief over the objects."""

    Config = BeliefConfig
    reads = "words"
    reads_word_pairs = True

    def __init__(self, config: BeliefConfig, sizes: InputSizes, rngs: nnx.Rngs) -> None:
        super().__init__(config, sizes, rngs)
        self.words = word_vectors.create_embedding_layer(sizes, config.word_width, rngs)
        self.lstm = BiLSTM(config.word_width, config.lstm_width, rngs)
        self.salience = Linear(2, config.word_width, rngs=rngs) if sizes.alignment else None
        self.reader = Reader(config, rngs)
        self.regions = RegionEncoder(config, sizes, rngs)
        self.finder = ObjectFinder(config, rngs)
        self.chooser = Chooser(config, rngs)
        self.refine = (
            nnx.Sequential(
                Linear(config.memory_width, config.second_look, rngs=rngs),
                nnx.relu,
                Linear(config.second_look, 4, kernel_init=nnx.initializers.zeros, rngs=rngs),
            )
            if config.second_look
            else None
        )
        self.verifier = Verifier(config, sizes, rngs) if config.verifier else None
        self.checker = checker.Checker(config, sizes, rngs) if config.checker else None
        self.translator = Translator(sizes, rngs) if config.checker else None
        self.namer = Namer(config, sizes, rngs) if config.namer else None
        self.glance = Glance(config, sizes, rngs) if config.glance else None
        self.uses_ground_scores = bool(config.verifier)
        self.members = Members(config, rngs) if config.members else None
        self.presence = (
            PresenceHead(sizes, config.absent_odds, rngs) if config.absent_odds else None
        )

    def __call__(self, batch: Batch) -> Output:
        batch = self.validate_batch(batch)
        if self.verifier is not None:
            return self._verified(batch, plural_as_one=True)
        reading = self._read(batch, None)
        beliefs = self._infer(batch, reading, _TARGET_SHORTLIST)
        last = beliefs[-1]
        scores = last.objects.by_region(last.of_objects)[:, None]
        unranked = (scores < _LEAST_BELIEF) * last.objects.fit[:, None]
        logits = jnp.log(scores + _LEAST_BELIEF) + unranked
        if self.presence is not None:
            scores *= self.presence(_asking_for_name(batch, reading))
        boxes, attention = self._final_boxes(batch, last), _attention(batch, reading, beliefs)
        return self.output(batch, logits, scores=scores, boxes=boxes, attention=attention)

    def find(self, batch: Batch) -> Output:
        """The last step weighs every region, since any number of them may fit."""
        if self.verifier is not None:
            return self._verified(self.validate_batch(batch), plural_as_one=False)
        if self.members is None:
            return self(batch)
        batch = self.validate_batch(batch)
        reading = self._read(batch, None)
        beliefs = self._infer(batch, reading, batch.regions.mask.shape[1])
        logits = beliefs[-1].objects.by_region(self.members(batch, reading, beliefs))[:, None]
        boxes, attention = (
            self._final_boxes(batch, beliefs[-1]),
            _attention(batch, reading, beliefs),
        )
        logits = nnx.log_sigmoid(logits)
        # Once it has seen a user's own classes, it knows them better than the detector does.
        if not self.config.members_see:
            logits = with_detector(batch, logits, self.config.name_shift)
        return postprocess_output(Output(jnp.exp(logits), logits, boxes, attention), batch, None)

    def loss(self, batch: Batch, training: TrainingContext) -> dict[str, LossTerm]:
        batch = self.validate_batch(batch)
        reading, mentions = self._read(batch, training), Mentions.of(batch, self.config.steps)
        runs = _draw_steps(reading, mentions, training)
        beliefs = self._reason(batch, reading, runs, _TARGET_SHORTLIST, training)
        last = beliefs[-1].objects
        terms = supervision.of_beliefs(batch, mentions, beliefs)
        terms |= supervision.of_reading(batch, mentions, reading)
        if self.members is not None:
            terms["members"] = supervision.of_members(
                batch, last, self.members(batch, reading, beliefs)
            )
        if self.verifier is not None:
            boxes, verdict = (
                self._final_boxes(batch, beliefs[-1]),
                self.verifier(batch, reading, beliefs),
            )
            terms |= supervision.of_scores("verifier", batch, last, boxes, verdict.logits)
            terms["describes"] = supervision.of_describing(batch, verdict.describes)
        if self.glance is not None:
            logits = self.glance(batch, reading, training)
            terms |= supervision.of_glance(batch, logits)
            verdict = verdict.averaged(last.shortlisted(jax.lax.stop_gradient(logits)))
        if self.checker is not None:
            change, _, terms["unusual"] = self._check(batch, reading, last, verdict, training)
            terms |= supervision.of_scores("checker", batch, last, boxes, verdict.logits + change)
        if self.namer is not None:
            name = self.namer.read(reading, batch.words.mask)
            named = self.namer(batch, name, training)
            terms |= supervision.of_naming(batch, mentions, name, named)
        if self.refine is not None:
            terms["boxes"] = supervision.of_boxes(batch, self._boxes(batch, last))
        if self.presence is not None:
            terms |= self.presence.loss(_asking_for_name(batch, reading))
        return terms

    @staticmethod
    def reasoning(attention: dict[str, np.ndarray], lengths: RowLengths) -> Reasoning:
        if kind := trace.kind(attention, lengths.words):
            return Reasoning(kind=kind)
        return Reasoning(
            trace.steps(attention, lengths.words, lengths.regions),
            check=trace.check(attention, lengths.words),
            terms=trace.extract_terms(attention, lengths.words, lengths.regions),
        )

    def _verified(self, batch: Batch, *, plural_as_one: bool) -> Output:
        reading = self._read(batch, None)
        by_steps = functools.partial(self._by_steps, batch, reading)
        if self.namer is None:
            answer = by_steps()
        else:
            name = self.namer.read(reading, batch.words.mask)
            named = self.namer(batch, name, None)
            answer = routing.by_name_or_steps(name, named, by_steps)
            if plural_as_one:
                boxes = groups.around_plural(batch, name, answer.logits, answer.boxes)
                answer = answer._replace(boxes=boxes)
        return self.output(batch, scores=nnx.sigmoid(answer.logits), **answer._asdict())

    def _by_steps(self, batch: Batch, reading: Reading) -> routing.Answer:
        """The last step weighs every region, since any number of them may fit."""
        assert self.verifier is not None
        beliefs = self._infer(batch, reading, batch.regions.mask.shape[1])
        objects, verdict = beliefs[-1].objects, self.verifier(batch, reading, beliefs)
        finalists, attention = None, _attention(batch, reading, beliefs)
        if self.glance is not None:
            verdict = verdict.averaged(objects.shortlisted(self.glance(batch, reading, None)))
            attention["glance"] = objects.by_region(verdict.logits - verdict.terms.sum(1))
        attention["verifier_terms"] = jax.vmap(objects.by_region, 1, 1)(verdict.terms)
        logits = verdict.logits
        if self.checker is not None and (seen := batch.phrases.finalists) is not None:
            finalists = checker.finalists(batch, objects, verdict, seen.shape[-1])
            change, attention["objections"], _ = self._check(batch, reading, objects, verdict, None)
            logits += change
            attention["finalists"], attention["name"] = seen[:, 0], reading.attention[:, -1, NAME]
            attention["change"] = objects.by_region(change)
        boxes = self._final_boxes(batch, beliefs[-1])
        return routing.Answer(objects.by_region(logits)[:, None], boxes, attention, finalists)

    def _check(
        self,
        batch: Batch,
        reading: Reading,
        objects: Objects,
        verdict: Verdict,
        training: TrainingContext | None,
    ) -> checker.Check:
        assert self.checker is not None and self.translator is not None
        directions = self.translator.of_words(batch.words)
        return self.checker(batch, reading, directions, objects, verdict, training)

    def _infer(self, batch: Batch, reading: Reading, shortlist: int) -> list[Belief]:
        runs = open_steps(1.0 * (reading.need > 0))
        return self._reason(batch, reading, runs, shortlist, None)

    def _read(self, batch: Batch, training: TrainingContext | None) -> Reading:
        embeddings = word_vectors.embed_words(self.words, batch.words)
        if training is not None and self.config.word_dropout:
            embeddings = dropout(
                mix_word_embeddings(embeddings, training), self.config.word_dropout, training
            )
        if self.salience is not None:
            embeddings += self.salience(_peaks(batch))
        return self.reader(embeddings, *self.lstm(embeddings, batch.words.mask), batch.words.mask)

    def _reason(
        self,
        batch: Batch,
        reading: Reading,
        runs: Float[Array, "sentences steps"],
        shortlist: int,
        training: TrainingContext | None,
    ) -> list[Belief]:
        own = batch.regions
        regions = Regions(own.mask, own.boxes, is_detected=own.is_detected).take(batch.image)
        states = self.regions(own, training)[batch.image]
        alignment = reading.mix(*evidence.of_words(batch).swapaxes(0, 1))
        rate = _DESCRIPTION_DROPOUT if self.config.word_dropout else 0
        is_shown = dropout(jnp.ones((*runs.shape, 1)), rate, training) > 0
        descriptions = is_shown * reading.description

        beliefs: list[Belief] = []
        for step in range(self.config.steps):
            count = shortlist if step == self.config.steps - 1 else _ANCHOR_SHORTLIST
            objects = self.finder(regions, states, alignment[:, step], descriptions[:, step], count)
            choice = self.chooser(objects, reading.control[:, step], beliefs)
            belief = masking.softmax(choice.logits, objects.mask)
            merged = merge_copies(belief, objects.boxes, batch.is_detected)
            beliefs.append(Belief(objects, belief, merged, runs[:, step], choice))
        return beliefs

    def _boxes(self, batch: Batch, objects: Objects) -> Float[Array, "sentences 1 regions 4"]:
        """Moves the sides of the shortlisted boxes."""
        boxes = batch.regions.boxes[batch.image]
        if self.refine is not None:
            offsets = nnx.one_hot(objects.regions, boxes.shape[1]).mT @ self.refine(objects.states)
            boxes = geometry.refine_detected_boxes(
                boxes, offsets, batch.regions.is_detected[batch.image]
            )
        return boxes[:, None]

    def _final_boxes(self, batch: Batch, last: Belief) -> Float[Array, "sentences 1 regions 4"]:
        boxes, belief = self._boxes(batch, last.objects), last.objects.by_region(last.of_regions)
        if self.refine is None:
            return boxes
        is_detected = batch.regions.is_detected[batch.image, None, :, None]
        return jnp.where(is_detected, box_ops.vote_boxes(boxes, boxes, belief[:, None]), boxes)


def _attention(batch: Batch, reading: Reading, beliefs: list[Belief]) -> dict[str, Array]:
    return {
        "runs": jnp.stack([own.runs for own in beliefs], 1),
        "roles": reading.attention,
        "belief": jnp.stack([own.objects.by_region(own.of_objects) for own in beliefs], 1),
        "match": jnp.stack(
            [step.objects.by_region(nnx.sigmoid(step.objects.logits)) for step in beliefs], 1
        ),
    }


def _peaks(batch: Batch) -> Float[Array, "sentences words 2"]:
    """Returns the best alignment of each word and pair. A word that fits something is a name."""
    both = evidence.of_words(batch).swapaxes(1, 2)
    is_region = batch.regions.mask[batch.image, None, None]
    return standardize_alignment(both.max(-1, where=is_region, initial=_LEAST_ALIGNMENT))


def _draw_steps(
    reading: Reading, mentions: Mentions, training: TrainingContext
) -> Float[Array, "sentences steps"]:
    """Runs the annotated steps, or else draws them, with a straight-through gradient."""
    chance = nnx.sigmoid(reading.need)
    drawn = chance + jax.lax.stop_gradient(jax.random.bernoulli(training.key(), chance) - chance)
    return open_steps(jnp.where(mentions.is_known[:, None], mentions.is_needed[:, :-1], drawn))


def _asking_for_name(batch: Batch, reading: Reading) -> Batch:
    """Returns the batch with the target's name as each phrase's query, for the presence head."""
    assert batch.words.queries is not None
    name = reading.mix(batch.words.queries, batch.words.pair_queries)[:, -1:, NAME]
    phrases = batch.phrases.replace(queries=masking.l2_normalize(jax.lax.stop_gradient(name)))
    if phrases.features is not None:
        phrases = phrases.replace(features=masking.l2_normalize(phrases.features))
    return batch.replace(phrases=phrases)
