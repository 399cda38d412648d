"""Accelerate. It resumes on any number of ranks.

torchrun --nproc-per-node 2 train_accelerate.py DATA OUT
"""

import common
import torch
from accelerate import Accelerator

import sprucfluo_like as sf

args = common.arguments(__doc__)
accelerator = Accelerator(cpu=True)
model = common.tiny_gpt2()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=3e-3))
loader = sf.accelerate_loader(accelerator, common.recipe(args.data), batch_size=2, global_batch_size=8)

checkpoint = args.out / "checkpoint"
if checkpoint.exists():
    accelerator.load_state(checkpoint)

step_loss = torch.zeros((), device=accelerator.device)
while loader.step < args.steps:
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch, num_items_in_batch=batch.info.loss_divisor).loss
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        step_loss += loss.detach() / loader.batches_per_step
        common.log_hashes(args.out, sf.hash_lines(batch.info))
        if batch.info.ends_step:
            mean = accelerator.reduce(step_loss, "sum").item() / accelerator.num_processes
            if accelerator.is_main_process:
                common.append(args.out / "losses.txt", f"{batch.info.step} {mean}\n")
            step_loss.zero_()
            if loader.step == args.steps:
                break
accelerator.save_state(checkpoint)
accelerator.end_training()
