#!/usr/bin/env bash
# Rebuilds the shipped `dga` in OUT/model. After a kill, the same command goes on where it stopped.
#
#   recipes/dga.sh REFER COCO_PHOTOS FLICKR_ENTITIES FLICKR_PHOTOS OUT
#
# REFER holds the folders refcoco, refcoco+ and refcocog. $FULL_SIZE names a COCO file of other
# photos at their full size, with every object labelled, such as FULL/train.json beside FULL/train.
# Where COCO_PHOTOS are shrunken, $SHARP_PHOTOS may name a folder with some of them at full size.
config=dga:steps
source "$(dirname "$0")/common.sh"

# RefCOCOg scores on many of RefCOCO's training photos, so those are held out.
convert refcocog_all refer --source "$refer/refcocog" --split-by umd
held_out=(--split-by unc --hold-out "$out/refcocog_all.jsonl")

# No training question names these, so that they show how the model does on a kind that is new to it.
new_kinds=(umbrella bottle bench tie clock "potted plant" laptop sheep backpack "wine glass")
compose() { convert "$1" compose --annotations "$out/$2.jsonl" "${new_kinds[@]/#/--without=}" "${@:3}"; }

convert all_full coco --source "${FULL_SIZE:?name a COCO file}" --images "${FULL_SIZE%.json}"
convert all_captions flickr30k --source "$entities" --images "$flickr"
convert boxes refer --source "$refer/refcoco" "${held_out[@]}"
convert boxes+ refer --source "$refer/refcoco+" "${held_out[@]}"
convert refcoco refer --source "$refer/refcoco" --images "$coco" "${held_out[@]}"
convert refcoco+ refer --source "$refer/refcoco+" --images "$coco" "${held_out[@]}"
convert refcocog refer --source "$refer/refcocog" --images "$coco" --split-by umd
convert questions flickr30k --source "$entities" --images "$flickr" --as-questions

# First the language of places, from boxes and labels alone.
compose layouts boxes --keep --count 5 --sets 0
compose layouts+ boxes+ --keep --count 0 --sets 0
only train layouts layouts+
for name in layouts layouts+; do
  prepare ${name}_train --config.candidates=given --config.features.from_labels=True
done
grounding-jax train --config $config --config.candidates=given --config.train.epochs=3 \
  --config.train.buckets=2 --config.optimizer.learning_rate=3e-3 \
  --data "$out/data/layouts_train" --workdir "$out/runs/layouts"

# Then the photos. The layouts stay in, since they hold 15 times as many of people's expressions.
compose coco refcoco --keep --count 24 --sets 12 --seed 1
compose coco+ refcoco+ --keep --count 24 --sets 12 --seed 2
compose coco_full all_full --count 24 --sets 6 --seed 3
compose flickr questions --keep --count 4 --sets 3
only train coco coco+ coco_full flickr
for name in coco coco+ coco_full; do
  prepare ${name}_train --config.features.bfloat16=True --config.features.mirror=True
done
prepare flickr_train --config.features.bfloat16=True
data=()
for name in coco coco+ coco_full flickr layouts layouts+; do data+=(--data "$out/data/${name}_train"); done
grounding-jax train --config $config --config.init_from="$out/runs/layouts" \
  --config.candidates=given --config.train.epochs=3 --config.train.buckets=4 \
  --config.train.resident_gigabytes=12 "${data[@]}" --workdir "$out/runs/photos"

# Then the verifier alone, on true and false texts. It is small, and needs few photos.
config=dga:verifier
first 200 all_full full
first 1000 questions few_questions
first 1000 all_captions captions
compose kinds refcoco --keep --count 6 --sets 10 --borrowed 5 --seed 1
compose kinds+ refcoco+ --keep --count 0 --sets 0 --borrowed 2 --seed 2
compose more refcoco --count 16 --sets 10 --seed 4
compose large full --count 8 --sets 40 --borrowed 6 --seed 3
compose asked few_questions --keep --count 0 --sets 2 --borrowed 1
compose all_described captions --count 0 --sets 0 --descriptions 8
grep -v '"sentences":\[\]' "$out/all_described.jsonl" >"$out/described.jsonl"
data=()
for name in kinds kinds+ large asked described more; do
  only train $name
  prepare ${name}_train
  data+=(--data "$out/data/${name}_train")
done
grounding-jax train --config $config --config.init_from="$out/runs/photos" \
  --config.optimizer.only=verifier. --config.optimizer.learning_rate=4e-3 \
  --config.optimizer.weight_decay=0.01 --config.train.epochs=3 --config.train.buckets=2 \
  --config.train.resident_gigabytes=6 "${data[@]}" --workdir "$out/runs/verifier"

# Then the glance alone, on what people wrote.
config=dga:glance
for name in refcoco refcoco+; do
  compose people_$name $name --keep --count 0 --sets 0 --borrowed 1
  only train people_$name
done
cat "$out"/people_refcoco{,+}_train.jsonl >"$out/people.jsonl"
prepare people --config.features.bfloat16=True --config.features.mirror=True
compose nouns few_questions --keep --count 0 --sets 0
only train nouns
prepare nouns_train --config.features.bfloat16=True
grounding-jax train --config $config --config.init_from="$out/runs/verifier" \
  --config.optimizer.only=glance. --config.optimizer.learning_rate=3e-3 --config.train.epochs=3 \
  --config.train.buckets=1 --config.train.sentences_per_image=2 --config.train.resident_gigabytes=6 \
  --data "$out/data/people" --data "$out/data/described_train" \
  --data "$out/data/nouns_train" --workdir "$out/runs/glance"

# Then the translator, from texts alone.
[ -e "$out/translated" ] ||
  python "$(dirname "$0")/translate.py" "$out"/{described_train,people,all_captions}.jsonl \
    --init-from "$out/runs/glance" --out "$out/translated" --bfloat16

# Then the checker alone, on crops of the finalists that the others choose.
config=dga:checker
from_glance=(--config.init_from="$out/runs/glance" --config.optimizer.only=checker.)
first 2900 all_captions many_captions
compose many_described many_captions --count 0 --sets 0 --descriptions 8
only train many_described
grep -v '"sentences":\[\]' "$out/many_described_train.jsonl" >"$out/looks_flickr.jsonl"
cp "$out/people.jsonl" "$out/looks_coco.jsonl"
for name in ${SHARP_PHOTOS:+refcoco refcoco+}; do
  convert sharp_$name refer --source "$refer/$name" --images "$SHARP_PHOTOS" "${held_out[@]}"
  compose sharp_people_$name sharp_$name --keep --count 0 --sets 0 --borrowed 1
  only train sharp_people_$name
  cat "$out/sharp_people_${name}_train.jsonl" >>"$out/looks_coco.jsonl"
done
for name in looks_coco looks_flickr; do
  prepare $name "${from_glance[@]}" --config.features.bfloat16=True
done
grounding-jax train --config $config --config.init_from="$out/translated" \
  --config.optimizer.only=checker. --config.optimizer.learning_rate=5e-3 \
  --config.optimizer.weight_decay=0.01 --config.train.epochs=3 --config.train.buckets=1 \
  --config.train.resident_gigabytes=6 --data "$out/data/looks_coco" --data "$out/data/looks_flickr" \
  --workdir "$out/runs/checker"

# Last the namer alone, on every box. COCO's boxes are complete, and teach its scores. Flickr30K adds
# other nouns, and descriptions such as "the boy jumping", which are no bare names.
config=dga:namer
first 2900 questions many_questions
compose names_full all_full --count 3 --sets 40 --borrowed 4 --seed 5
compose names_coco refcoco --keep --count 3 --sets 12 --borrowed 2 --seed 5
compose names_flickr many_questions --keep --count 0 --sets 0
only train names_full names_coco names_flickr
cp "$out/described_train.jsonl" "$out/names_described.jsonl"
for name in names_full_train names_coco_train; do prepare $name --config.features.mirror=True; done
for name in names_flickr_train names_described; do prepare $name; done
data=()
for name in full_train coco_train flickr_train described; do data+=(--data "$out/data/names_$name"); done
grounding-jax train --config $config --config.init_from="$out/runs/verifier" \
  --config.optimizer.only=namer. --config.optimizer.learning_rate=5e-3 \
  --config.optimizer.weight_decay=0.1 --config.train.steps=4000 --config.train.buckets=1 \
  --config.train.resident_gigabytes=10 "${data[@]}" --weights 3,3,5,1 --workdir "$out/runs/namer"
[ -e "$out/joined" ] ||
  python "$(dirname "$0")/join.py" "$out/runs/checker" "$out/runs/namer" --out "$out/joined"

# The data that docs/shipped.md scores on.
config=dga
compose composed refcoco --count 24 --sets 0
compose composedg refcocog --count 24 --sets 0
compose sets refcoco --count 0 --sets 24
compose setsg refcocog --count 0 --sets 24
for name in refcoco refcoco+ refcocog questions composed composedg sets setsg described kinds kinds+; do
  only val $name
  prepare ${name}_val --config.init_from="$out/runs/checker" --config.model.namer=0
done
# This is about the lowest threshold that refuses 80% of false descriptions and 93% of look-alikes.
grounding-jax export --model "$out/joined" --out "$out/model" --threshold 0.48 \
  --calibrate "$out/data/refcoco_val" --calibrate "$out/data/refcoco+_val" \
  --calibrate "$out/data/refcocog_val" --calibrate "$out/data/described_val"
