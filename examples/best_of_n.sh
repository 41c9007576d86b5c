#!/usr/bin/env bash
# Samples four answers to each question, and keeps the best and the worst as a preference pair.
#
#   examples/best_of_n.sh MODEL REWARD_MODEL
set -euo pipefail

batchyard submit "$(dirname "$0")/questions.jsonl" --kind best_of_n --model "$1" \
    --param reward_model="$2" --param n=4 --param max_tokens=48 --param seed=1 \
    --pairs -o pairs.jsonl >&2
cat pairs.jsonl
