#!/usr/bin/env bash
# Tries a prompt on three random rows, and estimates the tokens and the time of the whole file.
#
#   examples/trial.sh MODEL
set -euo pipefail

batchyard run "$(dirname "$0")/questions.jsonl" --model "$1" --template 'Answer briefly. {prompt}' \
    --param max_tokens=24 --sample 3 -o trial.jsonl
