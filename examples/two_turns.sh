#!/usr/bin/env bash
# Answers a question, and then a second one that refers to the first answer.
# The questions are in MT-Bench's layout. It needs a service with the model `chat`.
here=$(dirname "$0")

exec batchyard submit "$here/two_turns.jsonl" --stages "$here/two_turns.yaml" \
  --param temperature=0 --param max_tokens=64 --shape columns -o conversations.jsonl "$@"
