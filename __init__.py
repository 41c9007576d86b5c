"""batchyard: batch inference that gives every row exactly once, with the model's own answer."""
