"""torch's DataLoader with workers, each of which is a lane. It has no checkpoints.

python train_dataloader.py DATA OUT
"""

from itertools import islice

import common
import torch
from torch.utils.data import DataLoader

import sprucfluo_like as sf

if __name__ == "__main__":
    args = common.arguments(__doc__)
    model = common.tiny_gpt2()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    loader = DataLoader(sf.PipeDataset(common.recipe(args.data)), batch_size=8, num_workers=2, collate_fn=sf.Collator())

    for step, batch in enumerate(islice(loader, args.steps)):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        common.append(args.out / "losses.txt", f"{step} {loss.item()}\n")
        common.log_hashes(args.out, "".join(f"{digest}\n" for digest in sf.hash_samples(batch["input_ids"])))
