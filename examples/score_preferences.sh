#!/usr/bin/env bash
# Scores preference pairs, and prints how often the reward model prefers the chosen answer.
#
#   examples/score_preferences.sh REWARD_MODEL
set -euo pipefail

batchyard submit "$(dirname "$0")/preferences.jsonl" --model "$1" -o scores.jsonl >&2

python - <<'PYTHON'
import json

with open("scores.jsonl") as lines:
    pairs = [json.loads(line)["response"]["body"]["data"] for line in lines]
agreed = sum(chosen["score"] > rejected["score"] for chosen, rejected in pairs)
print(f"The model prefers the chosen answer in {agreed} of {len(pairs)} pairs.")
PYTHON
