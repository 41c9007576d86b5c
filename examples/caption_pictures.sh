#!/usr/bin/env bash
# Captions every picture in a folder and those below it, and writes each one's path and caption to Parquet.
#
#   examples/caption_pictures.sh FOLDER HuggingFaceTB/SmolVLM-256M-Instruct

exec batchyard run "$1" --image-column picture --model "$2" --template 'Describe this picture in one sentence.' \
  --param max_tokens=48 --param temperature=0 --output-column caption --shape columns -o captions.parquet
