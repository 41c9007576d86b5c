#!/usr/bin/env bash
# Answers each question with two prompts, and has a judge choose between the answers.
# It needs a service with the model `chat`.
here=$(dirname "$0")

exec batchyard submit "$here/questions.jsonl" --stages "$here/compare_prompts.yaml" \
  --param temperature=0 --param max_tokens=32 -o compared.csv "$@"
