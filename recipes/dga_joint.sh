#!/usr/bin/env bash
# Trains the pretrained `dga_joint` from nothing, in OUT/model. After a kill, run it again to resume.
#
#   recipes/dga_joint.sh REFER COCO_IMAGES FLICKR_ENTITIES FLICKR_IMAGES OUT
#
# REFER holds the directories refcoco, refcoco+ and refcocog. $FULL_SIZE names a COCO file of other
# images at their full size, with every object labelled, such as FULL/train.json beside FULL/train.
# The defaults suit two CPU cores. With an accelerator, raise $COCO_IMAGE_COUNT, $FLICKR_IMAGE_COUNT
# and $STEP_COUNT.
config=dga_joint
source "$(dirname "$0")/common.sh"

compose() { convert "$1" compose --annotations "$out/$2.jsonl" "${@:3}"; }
# `merge NEW "NAME..." FLAG...`
merge() {
  local name inputs=()
  for name in $2; do inputs+=(--annotations "$out/$name.jsonl"); done
  convert "$1" merge "${inputs[@]}" "${@:3}"
}

# People's expressions. `merge` holds out the val and test images of all three sets.
convert refcoco refer --source "$refer/refcoco" --images "$coco" --split-by unc
convert refcoco+ refer --source "$refer/refcoco+" --images "$coco" --split-by unc
convert refcocog refer --source "$refer/refcocog" --images "$coco" --split-by umd
merge merged "refcoco refcoco+ refcocog" --max-train-images "${COCO_IMAGE_COUNT:-3000}"
convert questions flickr30k --source "$entities" --images "$flickr" --as-questions
convert captions flickr30k --source "$entities" --images "$flickr"
convert full coco --source "${FULL_SIZE:?name a COCO file}" --images "${FULL_SIZE%.json}"
only train merged questions captions full

# Generated expressions, class names and false texts, beside people's own.
compose nouns questions_train --keep --count 1 --sets 2 --borrowed 1
compose descriptions captions_train --count 0 --sets 0 --descriptions 8
merge flickr "nouns descriptions" --max-train-images "${FLICKR_IMAGE_COUNT:-1200}"
compose coco_full full_train --count 12 --sets 32 --borrowed 2
compose objects merged_train --keep --count 12 --sets 6 --borrowed 1 --contradicted 3
# The detector labels parts, and the objects that COCO has no category for.
[ -e "$out/parts.jsonl" ] ||
  python "$(dirname "$0")/label_parts.py" "$out/merged_train.jsonl" --out "$out/parts.jsonl"
merge coco "objects parts"
# On ground-truth boxes and labels no object is missed, so counting is learned from clean examples.
# They also resemble the regions of an external detector and of custom classes.
for seed in 1 2; do compose layouts$seed merged_train --count 28 --sets 1 --seed $seed; done
merge layouts "layouts1 layouts2"

# Small images have few small objects, so only the full-size ones keep every proposal.
prepare coco --config.features.regions=128
prepare coco_full
prepare flickr --config.features.regions=128
prepare layouts --config.candidates=given --config.features.from_labels=True
data=()
for name in coco coco_full flickr layouts; do data+=(--data "$out/data/$name"); done
grounding-jax train --config $config --config.train.steps="${STEP_COUNT:-3200}" "${data[@]}" \
  --workdir "$out/run"

# Calibration, on true and false texts about val images.
only val refcoco refcoco+ refcocog captions
for name in refcoco refcoco+ refcocog; do
  head -n 200 "$out/${name}_val.jsonl" >"$out/${name}_sample.jsonl"
done
merge sample "refcoco_sample refcoco+_sample refcocog_sample"
compose coco_val sample --keep --count 2 --sets 2 --borrowed 1 --contradicted 1
compose flickr_val captions_val --count 0 --sets 0 --descriptions 8
prepare coco_val
prepare flickr_val
grounding-jax export --model "$out/run" --out "$out/model" --threshold 0.4 \
  --calibrate "$out/data/coco_val" --calibrate "$out/data/flickr_val"
