"""Plain DDP. Kill it at any time, and start it again on any number of ranks:

torchrun --nproc-per-node 2 train_ddp.py DATA OUT
"""

from contextlib import nullcontext

import common
import torch
import torch.distributed as dist

import sprucfluo_like as sf

args = common.arguments(__doc__)
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(common.tiny_gpt2())
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
loader = sf.Loader(common.recipe(args.data), batch_size=2, global_batch_size=8)

checkpoint = args.out / "checkpoint.pt"
if checkpoint.exists():
    saved = torch.load(checkpoint, weights_only=True)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    loader.load_state_dict(saved["loader"])

step_loss = torch.zeros(())
while loader.step < args.steps:  # Each `for` is an epoch.
    for batch in loader:
        info = batch.info
        with nullcontext() if info.ends_step else model.no_sync():
            # A sum over a divisor, not a mean: a batch of filler rows gives 0 instead of NaN.
            loss = model(**batch, num_items_in_batch=info.loss_divisor).loss
            loss.backward()
        step_loss += loss.detach()
        common.log_hashes(args.out, sf.hash_lines(info))
        if not info.ends_step:
            continue

        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(step_loss)
        state = loader.gather_state_dict()
        if dist.get_rank() == 0:
            common.append(args.out / "losses.txt", f"{info.step} {step_loss.item() / dist.get_world_size()}\n")
            common.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "loader": state}, checkpoint)
        step_loss.zero_()
        if loader.step == args.steps:
            break
dist.destroy_process_group()
