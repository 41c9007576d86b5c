#!/usr/bin/env bash
# Evaluates a served model with lm-evaluation-harness (pip install 'lm-eval[api]'), which needs no copy of
# the model or its tokenizer. The task is the four preference pairs, as multiple choice.
#
#   examples/lm_eval.sh MODEL
set -euo pipefail

task=$(mktemp -d)
trap 'rm -r "$task"' EXIT
cat >"$task/preferences.yaml" <<YAML
task: preferences
dataset_path: json
dataset_kwargs: {data_files: {test: "$(cd "$(dirname "$0")" && pwd)/preferences.jsonl"}}
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{prompt}}\nAnswer:"
doc_to_choice: "{{[chosen, rejected]}}"
doc_to_target: 0
metric_list: [{metric: acc}]
YAML

url=${BATCHYARD_URL:-http://127.0.0.1:8000}/v1/completions
lm_eval --model local-completions --tasks preferences --include_path "$task" --batch_size 8 \
    --model_args "model=$1,base_url=$url,tokenizer_backend=remote,auth_token=${BATCHYARD_API_KEY:-none}"
