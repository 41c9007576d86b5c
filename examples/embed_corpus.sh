#!/usr/bin/env bash
# Embeds a corpus to Parquet, then finds its two closest passages.
#
#   examples/embed_corpus.sh EMBEDDING_MODEL
set -euo pipefail

batchyard submit "$(dirname "$0")/passages.csv" --model "$1" -o vectors.parquet >&2

python - <<'PYTHON'
import numpy as np
import pyarrow.parquet as parquet

table = parquet.read_table("vectors.parquet")
vectors = np.stack(table["embedding"].to_numpy())
vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
similarity = vectors @ vectors.T
np.fill_diagonal(similarity, -1)
for row in np.unravel_index(similarity.argmax(), similarity.shape):
    print(table["id"][row], table["text"][row])
PYTHON
