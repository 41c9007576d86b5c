#!/usr/bin/env bash
# Samples four answers to each question, and writes the best as fine-tuning data if the judge likes it.
# It needs a service with the models `chat` and `judge`.
here=$(dirname "$0")

exec batchyard submit "$here/questions.jsonl" --stages "$here/fine_tuning.yaml" --param seed=1 \
  --shape messages -o train.jsonl "$@"
