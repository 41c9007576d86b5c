#!/usr/bin/env bash
# Gives one vector for each document, however long: the mean of its chunks' vectors.
# It needs a service with the model `embed`.
here=$(dirname "$0")

exec batchyard submit "$here/documents.jsonl" --model embed --chunk 64 --overlap 8 --pool \
  --keep title -o documents.parquet "$@"
