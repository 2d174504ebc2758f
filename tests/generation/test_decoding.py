"""The sampler, against Hugging Face's `generate` and the distribution that it should draw from."""

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import TopPLogitsWarper

from dp_sweeps.generation.decoding import Decoder
from tests.fine_tuning.starts import saved, theirs

TEXT, END = range(5, 23), (3, 4)
PROMPTS = [[2], [2, 7, 9, 11, 6, 8, 20, 21, 5, 5], [2, 12], [2, 5, 17, 13], [2, 19, 18]]


def streams(numbers):
    return [np.random.default_rng(number) for number in numbers]


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gpt-neox"])
def test_a_ragged_batch_gets_the_greedy_text_of_each_prompt_alone(kind, tmp_path):
    model = theirs(saved(kind, tmp_path), causal=True)
    limits = [20 - len(prompt) for prompt in PROMPTS]  # With its padding, a row outgrows the 20 positions.
    made = Decoder(model, TEXT, END, 0, 1).continuations(PROMPTS, limits, streams(range(5)))
    for prompt, limit, (ids, ended) in zip(PROMPTS, limits, made, strict=True):
        options = {"eos_token_id": list(END), "suppress_tokens": [0, 1, 2], "min_new_tokens": 1}
        wanted = model.generate(torch.tensor([prompt]), max_new_tokens=limit, **options)[
            0, len(prompt) :
        ].tolist()
        assert (ids, ended) == ((wanted[:-1], True) if wanted[-1] in END else (wanted, False))


def test_a_row_does_not_depend_on_those_that_end_beside_it(tmp_path):
    decoder = Decoder(theirs(saved("llama", tmp_path), causal=True), TEXT, END, 1.5, 0.95)
    together = decoder.continuations(PROMPTS * 2, [9] * 10, streams(range(10)))
    assert together == [decoder.continuations([p], [9], streams([n]))[0] for n, p in enumerate(PROMPTS * 2)]
    assert {made.ended for made in together} == {True, False}
    assert all(made.ids and set(made.ids) <= set(TEXT) for made in together)


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.6, 0.7)])
def test_tokens_are_drawn_from_the_tempered_nucleus(temperature, top_p, tmp_path):
    model, count = theirs(saved("gpt2", tmp_path), causal=True), 2000
    logits = model(torch.tensor([[2]])).logits[:, -1, 5:].detach() / temperature
    wanted = TopPLogitsWarper(top_p)(None, logits).softmax(1)[0].numpy()
    decoder = Decoder(model, TEXT, END, temperature, top_p)
    made = decoder.continuations([[2]] * count, [1] * count, streams(range(count)))
    drawn = np.bincount([ids[0] - 5 for ids, _ in made], minlength=len(TEXT))
    assert (drawn > 0).tolist() == (wanted > 0).tolist()
    assert chisquare(drawn[wanted > 0], count * wanted[wanted > 0]).pvalue > 0.01
