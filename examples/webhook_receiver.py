"""Prints each event whose signature is right. The service needs `--webhook-allow 127.0.0.1` to call it.

curl http://127.0.0.1:8000/v1/webhook_secret
WEBHOOK_SECRET=whsec_... python examples/webhook_receiver.py 9000
batchyard submit examples/questions.jsonl --model MODEL --webhook-url http://127.0.0.1:9000
"""

import os
import sys

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from standardwebhooks import Webhook, WebhookVerificationError

webhook = Webhook(os.environ["WEBHOOK_SECRET"])
app = FastAPI()


@app.post("/")
async def receive(request: Request) -> None:
    try:
        event = webhook.verify(await request.body(), dict(request.headers))
    except WebhookVerificationError as error:
        raise HTTPException(400, str(error)) from None
    # An event can come more than once. Its `id` tells a repeat.
    print(event["type"], event["data"]["id"], flush=True)


uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
