"""A row's logprobs depend neither on its place in a step nor on how many its neighbours ask for."""

import pytest
import torch
from batchyard.engine.sampling import logprobs


@pytest.mark.parametrize("vocabulary", [5000, 5003])
def test_ties_go_to_the_lowest_token_however_many_are_asked_for(device, vocabulary):
    logits = torch.randn(130, vocabulary, generator=torch.Generator().manual_seed(0)).round().to(device)
    tokens = torch.arange(130, device=device)
    crowd = logprobs.read(logprobs.of_tokens(logits, tokens, 20))
    for row, top in ((1, 0), (2, 1), (129, 7)):
        (alone,) = logprobs.read(logprobs.of_tokens(logits[[row]], tokens[[row]], top))
        assert (alone.logprob, alone.top) == (crowd[row].logprob, crowd[row].top[:top])
        values, order = logits[row].log_softmax(0).sort(descending=True, stable=True)
        assert [token for token, _ in crowd[row].top] == order[:20].tolist()
        assert [value for _, value in crowd[row].top] == pytest.approx(values[:20].tolist())
