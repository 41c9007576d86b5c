"""Runs a batch with the unmodified OpenAI SDK.

python examples/openai_batch.py MODEL
"""

import json
import os
import sys
import time

from openai import OpenAI

model = sys.argv[1]
client = OpenAI(
    base_url=os.environ.get("BATCHYARD_URL", "http://127.0.0.1:8000") + "/v1",
    api_key=os.environ.get("BATCHYARD_API_KEY", "none"),
)

lines = [
    {
        "custom_id": country,
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": {
            "model": model,
            "messages": [{"role": "user", "content": f"What is the capital of {country}?"}],
            "max_tokens": 24,
        },
    }
    for country in ["France", "Japan", "Kenya"]
]
file = client.files.create(
    file=("capitals.jsonl", "\n".join(map(json.dumps, lines)).encode()), purpose="batch"
)
batch = client.batches.create(input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h")

while batch.status in ("validating", "in_progress"):
    time.sleep(0.5)
    batch = client.batches.retrieve(batch.id)
if not batch.output_file_id:
    sys.exit(f"The batch is {batch.status} and has no answers: {batch.errors or batch.request_counts}")

for line in client.files.content(batch.output_file_id).iter_lines():
    result = json.loads(line)
    print(f"{result['custom_id']}: {result['response']['body']['choices'][0]['message']['content']!r}")
