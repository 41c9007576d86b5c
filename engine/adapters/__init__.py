"""peft's LoRA adapters: what their files say, and how many of them run on one model's weights."""
