"""Uses the engine inside your own program, with no service: tokens in, results out.

python examples/in_process.py MODEL
"""

import sys

from batchyard.engine.engine import Engine
from batchyard.engine.model_info import EngineOptions
from batchyard.engine.requests import Failed, Request, Sampling
from transformers import AutoTokenizer

model = sys.argv[1]
engine = Engine.load(EngineOptions(model))
tokenizer = AutoTokenizer.from_pretrained(model)
stops = frozenset(engine.info.stop_token_ids)
sampling = Sampling(max_tokens=24, temperature=0, stop_token_ids=stops, model_rules=True)

questions = ["What is the capital of France?", "Name a river."]
conversations = [[{"role": "user", "content": question}] for question in questions]
prompts = tokenizer.apply_chat_template(conversations, add_generation_prompt=True)["input_ids"]

results = engine.run([Request(tuple(token_ids), sampling) for token_ids in prompts])
for question, result in zip(questions, results, strict=True):
    if isinstance(result, Failed):
        sys.exit(result.message)
    print(question, repr(tokenizer.decode(result.choices[0].token_ids, skip_special_tokens=True)))
