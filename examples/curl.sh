#!/usr/bin/env bash
# Starts a job, waits for it and prints its results as CSV, with curl alone.
#
#   examples/curl.sh MODEL
set -euo pipefail

api() {
    curl --silent --show-error --fail-with-body --header "Authorization: Bearer ${BATCHYARD_API_KEY:-none}" \
        "${BATCHYARD_URL:-http://127.0.0.1:8000}/v1/$1" "${@:2}"
}

reply=$(api jobs --header 'Content-Type: application/json' --data '{
    "model": "'"$1"'",
    "inputs": [{"prompt": "Name a colour."}, {"prompt": "Name a river."}],
    "params": {"max_tokens": 16}
}') || { echo "$reply" >&2; exit 1; }
job=$(cut -d '"' -f 4 <<<"$reply") # the id comes first; with jq: jq -r .id

while [[ $(api "jobs/$job") =~ \"status\":\"(validating|in_progress)\" ]]; do
    sleep 0.5
done
api "jobs/$job/export?format=csv"
