"""torchdata's StatefulDataLoader. It resumes with the same numbers of ranks and workers.

python train_stateful_dataloader.py DATA OUT
"""

from itertools import islice

import common
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import sprucfluo_like as sf

if __name__ == "__main__":
    args = common.arguments(__doc__)
    model = common.tiny_gpt2()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    dataset = sf.PipeDataset(common.recipe(args.data))
    loader = StatefulDataLoader(dataset, batch_size=8, num_workers=2, collate_fn=sf.Collator())
    parts, checkpoint, done = {"model": model, "optimizer": optimizer, "loader": loader}, args.out / "checkpoint.pt", 0

    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        done = saved["steps"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for step, batch in enumerate(islice(loader, args.steps - done), done):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        common.append(args.out / "losses.txt", f"{step} {loss.item()}\n")
        common.log_hashes(args.out, "".join(f"{digest}\n" for digest in sf.hash_samples(batch["input_ids"])))
        common.save({"steps": step + 1, **{name: part.state_dict() for name, part in parts.items()}}, checkpoint)
