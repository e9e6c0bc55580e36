# What each recipe starts with. It sets `config`, and then reads this file with `source`.
set -euo pipefail
[ $# -eq 5 ] || { sed -n '4p' "$0" >&2; exit 2; }
refer=$1 coco=$2 entities=$3 flickr=$4 out=$5
[ ! -e "$out/model" ] || { echo "$out/model is already made"; exit 0; }

convert() { grounding-jax-convert "${@:2}" --out "$out/$1.jsonl"; }
prepare() { grounding-jax prepare "$out/$1.jsonl" --config "$config" --out "$out/data/$1" "${@:2}"; }
# `only SPLIT NAME...` writes NAME_SPLIT.jsonl, with that split's records of NAME.jsonl.
only() {
  local name
  for name in "${@:2}"; do
    grep "\"split\":\"$1\"" "$out/$name.jsonl" >"$out/${name}_$1.jsonl" ||
      { echo "error: $out/$name.jsonl has no $1 record; are their photos there?" >&2; exit 1; }
  done
}
# `first N NAME NEW` writes NEW.jsonl, with the first N train records of NAME.jsonl, and its val.
first() {
  awk -v most="$1" '/"split":"val"/ || (/"split":"train"/ && ++seen <= most)' \
    "$out/$2.jsonl" >"$out/$3.jsonl"
}
