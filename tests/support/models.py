import torch
from transformers import GPT2Config, GPT2LMHeadModel


def tiny_model(vocab_size=256, layers=1):
    torch.manual_seed(0)
    quiet = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(
        GPT2Config(vocab_size=vocab_size, n_layer=layers, n_head=2, n_embd=16, initializer_range=0.5, **quiet)
    )
