#!/usr/bin/env bash
# Rebuilds the shipped `dign` in OUT/model. After a kill, the same command goes on where it stopped.
#
#   recipes/dign.sh REFER COCO_PHOTOS FLICKR_ENTITIES FLICKR_PHOTOS OUT
#
# REFER holds the folders refcoco and refcocog.
config=dign:no_presence
source "$(dirname "$0")/common.sh"

# RefCOCOg scores on many of RefCOCO's training photos, so those are held out.
convert refcocog_all refer --source "$refer/refcocog" --split-by umd
held_out=(--split-by unc --hold-out "$out/refcocog_all.jsonl")

convert flickr flickr30k --source "$entities" --images "$flickr" --with-regions
convert refcoco refer --source "$refer/refcoco" --images "$coco" "${held_out[@]}"
convert refcocog refer --source "$refer/refcocog" --images "$coco" --split-by umd
captions() { convert "$1" compose --annotations "$out/$2.jsonl" --count 0 --sets 0 "${@:3}"; }
# The records' regions are only for `compose` to write about.
detected() { prepare "$@" --config.candidates=detected; }

# First the words for how two things lie, from the boxes and labels of all of Flickr30K's images.
convert boxes flickr30k --source "$entities" --with-regions
captions all_layouts boxes --captions 4
only train all_layouts
grep -v '"sentences":\[\]' "$out/all_layouts_train.jsonl" >"$out/layouts.jsonl"
prepare layouts --config.features.from_labels=True --config.features.bfloat16=True
grounding-jax train --config $config --config.train.epochs=2 --config.train.buckets=1 \
  --data "$out/data/layouts" --workdir "$out/runs/layouts"

# Then the photos: people's captions, some with an absent thing swapped in, and composed ones.
captions mixed flickr --keep --captions 3 --swaps 1
captions coco refcoco --captions 8
only train mixed coco
only val flickr
for name in mixed_train coco_train; do detected $name --config.features.bfloat16=True; done
detected flickr_val

# The data that docs/shipped.md scores on.
captions alike flickr --captions 8
captions alike_coco refcoco --captions 8
captions alike_cocog refcocog --captions 8
only val alike alike_coco alike_cocog
only test flickr
for name in alike_val alike_coco_val alike_cocog_val flickr_test; do detected $name; done

grounding-jax train --config $config --config.init_from="$out/runs/layouts" --workdir "$out/runs/photos" \
  --data "$out/data/mixed_train" --data "$out/data/coco_train" --data "$out/data/flickr_val" \
  --config.train.resident_gigabytes=8

# Last the presence head alone, on captions with one phrase that is absent or of a wrong colour.
config=dign
first 2900 flickr many
captions false many --swaps 2 --recoloured 2
captions swapped many --swaps 2
captions recoloured many --recoloured 2
only train false
only val swapped recoloured
for name in false_train swapped_val recoloured_val; do detected $name; done
grounding-jax train --config $config --config.init_from="$out/runs/photos" \
  --config.optimizer.only=presence. --config.optimizer.name=adamw --config.optimizer.learning_rate=1e-2 \
  --config.optimizer.weight_decay=0.01 --config.model.absent_odds=0.6 --config.train.epochs=6 \
  --config.train.buckets=1 --data "$out/data/false_train" --workdir "$out/runs/presence"
grounding-jax export --model "$out/runs/presence" --out "$out/model" --calibrate "$out/data/swapped_val"
