#!/usr/bin/env bash
# Asks three typed questions of each review in a CSV, and writes the answers with their probabilities.
#
#   examples/decisions.sh CHAT_MODEL
here=$(dirname "$0")

exec batchyard submit "$here/reviews.csv" --model "$1" --questions "$here/review.questions.json" \
  --template 'A review of a {product}: {text}' --shape columns -o decisions.parquet
