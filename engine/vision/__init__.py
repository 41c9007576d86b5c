"""Images: from the model's own processor, through its vision tower, into a prompt."""
