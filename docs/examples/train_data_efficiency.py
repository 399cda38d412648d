"""A curriculum, token-budget batches and Random-LTD, all from deepspeed_config.json. Run it again to resume:

python train_data_efficiency.py DATA OUT
"""

import json
from pathlib import Path

import common
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import sprucfluo_like as sf

args = common.arguments(__doc__)
config = sf.curriculum.from_deepspeed_config(Path(__file__).with_name("deepspeed_config.json"))


def first_bytes(text):
    return list(text.encode()[:128])


documents = sf.load_corpus(args.data, shuffle_files=0).seeded_shuffle(0, buffer_size=100)
loader = sf.Loader(config.apply(documents.then(sf.tokenize, first_bytes)), **config.loader_options())

torch.manual_seed(0)
no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}  # So that runs can be compared.
sizes = {"vocab_size": 256, "bos_token_id": 0, "eos_token_id": 0, "n_layer": 4, "n_head": 2, "n_embd": 16}
model = GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout))
ltd = config.random_ltd(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scheduler = config.scaled_lr(config.layer_token_lr(optimizer, ltd))

parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "ltd": ltd, "loader": loader}
checkpoint = args.out / "checkpoint.pt"
if checkpoint.exists():
    for name, state in torch.load(checkpoint, weights_only=True).items():
        parts[name].load_state_dict(state)

step_loss = 0.0
for batch in loader:
    info = batch.info
    if info.step >= args.steps:
        break
    ltd.set_batch(info)
    loss = model(**batch, num_items_in_batch=info.loss_divisor).loss
    loss.backward()
    step_loss += loss.item()
    if not info.ends_step:
        continue

    scheduler.scale(info)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    line = {"step": info.step, "loss": step_loss, "sequences": info.step_sequences, "kept_tokens": ltd.kept_tokens}
    common.append(args.out / "log.jsonl", json.dumps({**line, "width": batch["input_ids"].shape[1]}) + "\n")
    common.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
    step_loss = 0.0
