"""What the training examples share: a recipe, a tiny GPT-2 and the command line."""

import argparse
import os
from pathlib import Path

import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import sprucfluo_like as sf

SEQ_LEN = 32


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="a folder with a folder of text for each domain")
    parser.add_argument("out", type=Path, help="where checkpoints and logs go; run again to resume")
    parser.add_argument("--steps", type=int, default=20)
    parsed = parser.parse_args()
    (parsed.out / "hashes").mkdir(parents=True, exist_ok=True)
    return parsed


def recipe(data):
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")

    def rows(folder):
        documents = sf.load_corpus(folder, shuffle_files=0).seeded_shuffle(0, buffer_size=100)
        return documents.then(sf.tokenize_and_group_texts, tokenizer=tokenizer, seq_len=SEQ_LEN)

    return sf.mix({folder.name: (rows(folder), 1) for folder in sorted(data.iterdir())})


def tiny_gpt2():
    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}  # So that runs can be compared.
    return GPT2LMHeadModel(GPT2Config(n_layer=2, n_head=2, n_embd=16, n_positions=SEQ_LEN, **no_dropout))


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def log_hashes(out, text):
    """`sprucfluo diff one/hashes other/hashes` compares two runs."""
    append(out / "hashes" / f"rank{os.environ.get('RANK', 0)}.txt", text)


def save(state, path):
    torch.save(state, path.with_suffix(".tmp"))
    path.with_suffix(".tmp").replace(path)
