"""Fine-tunes a tiny Llama on conversations, in any of the forms. Run it again to resume.

python finetune_chat.py OUT chats.jsonl chatglm_records.json     packs, in the tokenizer's chat template
python finetune_chat.py OUT chatglm_records.json --chatglm       ChatGLM's prompts, windows and prefix mask
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import sprucfluo_like as sf

SEQ_LEN = 96


def make_loader(paths, tokenizer, chatglm):
    conversations = sf.load_conversations(paths)
    if chatglm:
        # This tokenizer has no [gMASK], so another of its special tokens stands in.
        special = {"gmask_id": 0, "bos_id": tokenizer.bos_token_id, "eos_id": tokenizer.eos_token_id}
        windows = conversations.then(sf.tokenize_chatglm, tokenizer, SEQ_LEN, strategy="singlesliding", **special)
        return sf.Loader(windows.seeded_shuffle(0).cycle(), 2, collate_fn=sf.GLMCollator())
    examples = conversations.seeded_shuffle(0).then(sf.tokenize_chat, tokenizer, SEQ_LEN, too_long="slide")
    packs = examples.then(sf.pack_examples, SEQ_LEN)
    return sf.Loader(packs.cycle(), 2, collate_fn=sf.Collator(padding_free=True))


def for_llama(batch):
    """ChatGLM takes the batch as it is. Llama has one channel of positions, and True means "may see"."""
    return {**batch, "position_ids": batch["position_ids"].sum(1), "attention_mask": ~batch["attention_mask"]}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="where the checkpoint goes")
    parser.add_argument("data", nargs="+", help="files of conversations")
    parser.add_argument("--chatglm", action="store_true")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args(arguments)

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    loader = make_loader(args.data, tokenizer, args.chatglm)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-2)

    parts, checkpoint = {"model": model, "optimizer": optimizer, "loader": loader}, args.out / "checkpoint.pt"
    args.out.mkdir(parents=True, exist_ok=True)
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)

    batches = iter(loader)
    while loader.step < args.steps:
        batch = next(batches)
        loss = model(**(for_llama(batch) if args.chatglm else batch)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {batch.info.step} loss {loss.item():.4f}")
        if loader.step % 10 == 0 or loader.step == args.steps:
            torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint.with_suffix(".tmp"))
            checkpoint.with_suffix(".tmp").replace(checkpoint)
    loader.close()


if __name__ == "__main__":
    main()
