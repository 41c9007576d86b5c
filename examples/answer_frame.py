"""A frame of questions to a frame of answers, with its index. It needs no running service."""

import batchyard
import pandas as pd

questions = pd.DataFrame({"country": ["France", "Japan"]}, index=["fr", "jp"])
answers = batchyard.run(
    questions,
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    template="What is the capital of {country}?",
    output_column="answer",
    max_tokens=32,
)
print(answers)
