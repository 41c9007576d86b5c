#!/usr/bin/env bash
# Reads a CSV of reviews, and writes it back as Parquet with a typed column for each field of a schema.
#
#   examples/typed_columns.sh CHAT_MODEL
here=$(dirname "$0")

exec batchyard submit "$here/reviews.csv" --model "$1" --schema "$here/review.schema.json" \
  --template 'Describe this review of a {product} as JSON: {text}' --shape columns -o reviews.parquet
