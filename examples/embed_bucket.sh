#!/usr/bin/env bash
# Embeds Parquet shards in a bucket to Parquet parts in a bucket. If it is stopped or killed, run it again.
# It takes the usual AWS variables, and AWS_ENDPOINT_URL for a server other than Amazon's.
#
#   examples/embed_bucket.sh EMBEDDING_MODEL s3://corpus/shards/ s3://corpus/vectors/
set -euo pipefail

batchyard run "$2" --model "$1" -o "$3"
