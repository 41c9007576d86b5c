"""What peft answers with an adapter, to hold the service's text against."""

import peft
from support.answers import Generator, user


def tuned(base, adapter):
    reference = Generator(base)
    reference.model = peft.PeftModel.from_pretrained(reference.model, adapter).eval()
    return reference


def answers(reference, questions, count, **options):
    prompts = (reference.chat_ids(user(text), add_generation_prompt=True, **options) for text in questions)
    return [reference.greedy(token_ids, count) for token_ids in prompts]
