#!/usr/bin/env bash
# Solves each problem eight times, and puts the commonest final number beside the true one.
# The problems are in GSM8K's layout. It needs a service with the model `chat`.
here=$(dirname "$0")

exec batchyard submit "$here/word_problems.jsonl" --stages "$here/majority_vote.yaml" --param seed=1 \
  -o votes.csv "$@"
