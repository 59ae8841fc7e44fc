"""The examples, at a tiny size and without downloads."""

import re

import numpy as np
import pytest
from tqdm import tqdm
from transformers import FlaxGPT2LMHeadModel, GPT2Config

import jaxdrop
from examples import digits, gpt2, vit
from tests.helpers import assert_close

pytestmark = pytest.mark.lenient


def test_digits_learns_with_a_schedule():
    loss, accuracy = digits.train_and_evaluate(
        jaxdrop.schedules.curriculum(0.5, 100), 0, 150, tqdm(disable=True)
    )
    assert loss < 0.4 and accuracy > 0.9


def test_gpt2_loss_curve_is_unchanged_by_accelerate(capsys):
    model = FlaxGPT2LMHeadModel(GPT2Config(11, 256, n_embd=16, n_layer=1, n_head=2))
    gpt2.compare_fine_tuning(model, np.arange(300) % 11, steps=20, batch=1, length=256, seeds=2)
    stdout = capsys.readouterr().out
    original_losses, accelerated_losses = np.array(
        re.findall(r"([\d.]+) ± \d", stdout), float
    ).reshape(2, 4)
    assert (
        "attention with dropout" in stdout
        and "left" not in stdout
        and accelerated_losses[-1] < accelerated_losses[0]
    )
    assert_close(accelerated_losses, original_losses, 0.003)


def test_vision_transformer_learns_with_stochastic_depth(monkeypatch):
    monkeypatch.setattr(vit, "NUM_LAYERS", 1)
    _, accuracy = vit.make_trainer(vit.Transformer("stochastic_depth", 0.4), 120)(0)
    assert accuracy > 0.7
