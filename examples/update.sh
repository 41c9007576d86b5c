#!/usr/bin/env bash
# Keeps answers.csv in step with a file that grows. Run it again after adding rows: only those are answered.
#
#   examples/update.sh MODEL examples/questions.jsonl
set -euo pipefail

batchyard run "$2" --model "$1" --param max_tokens=24 --id-column topic --update -o answers.csv
