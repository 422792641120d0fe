"""Each example runs as its README says, and shows what it claims to."""

import os
import re
import subprocess
import sys

import nbformat
import pytest
import torch
from nbclient import NotebookClient
from support import ROOT

EXAMPLES = ROOT / "examples"
HEART = ROOT.parent / "shared" / "heart"

needs_heart_data = pytest.mark.skipif(not HEART.is_dir(), reason="needs ../shared/heart")


def run(script, *arguments):
    command = [sys.executable, EXAMPLES / script, *arguments]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def number(label, text):
    return float(re.search(rf"{label} ([\d.e+-]*\d)", text)[1])


@needs_heart_data
def test_heart_disease_reaches_the_published_range_with_equal_weights_on_both_runtimes(tmp_path):
    for name, flags in [("local", ["--local"]), ("federated", [])]:
        printed = run("heart_disease/train.py", HEART, "--out", tmp_path / name, *flags)
        assert number("Accuracy on 254 test rows:", printed) >= 0.70
    local, federated = torch.load(tmp_path / "local"), torch.load(tmp_path / "federated")
    torch.testing.assert_close(local, federated, rtol=0, atol=0)


@needs_heart_data
def test_the_heart_disease_notebook_trains_on_a_federation(monkeypatch):
    monkeypatch.setenv("HEART_DATA", str(HEART))
    notebook = nbformat.read(EXAMPLES / "heart_disease" / "study.ipynb", 4)
    NotebookClient(notebook).execute(cwd=EXAMPLES / "heart_disease")
    printed = "".join(output.text for output in notebook.cells[-1].outputs)
    assert number("Accuracy on 254 test rows:", printed) >= 0.70
    assert "Same weights as simulated: True" in printed


def test_vertical_learning_gives_the_same_model_after_a_sites_restart():
    printed = run("vertical.py")
    assert number("after round", printed) < 300
    assert number("training rows:", printed) > 0.95
    assert "without the restart: True" in printed


def test_scaffold_reaches_the_pooled_model_although_a_site_misses_rounds():
    printed = run("scaffold.py")
    assert number("SCAFFOLD:", printed) < 1e-4 < 1e-2 < number("FedAvg:", printed)
    assert printed.endswith("[('moderate', 3), ('moderate', 4), ('moderate', 9)]\n")


def test_lora_lowers_the_loss_and_sends_only_adapters(tmp_path):
    from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=384, num_hidden_layers=1, **sizes)).save_pretrained(
        tmp_path
    )
    ByT5Tokenizer().save_pretrained(tmp_path)  # works on bytes, so it needs no vocabulary
    printed = run("lora.py", "--model", tmp_path)
    assert number("round 3:", printed) < number("round 1:", printed)
    assert number("The adapters have", printed) == 2 * (16 * 4 + 4 * 16)
