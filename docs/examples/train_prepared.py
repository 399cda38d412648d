"""From folders of text to a model whose domain weights follow its eval losses. Run it again to resume:

python train_prepared.py DATA OUT
"""

import json

import common
import torch

import sprucfluo_like as sf

EVALUATE_EVERY = 4

args = common.arguments(__doc__)
prepared, checkpoint = args.out / "prepared", args.out / "checkpoint.pt"

# The same as `sprucfluo prepare`. The second time, there is nothing left to do.
budgets = {"eval_rows": 2, "for_prune": 1e-5, "for_ft": 0}
rows = sf.prepare_domains(args.data, prepared, "openai-community/gpt2", seq_len=common.SEQ_LEN, **budgets)


def endless(domain):
    return sf.load_mds(prepared / "for_prune" / domain).seeded_shuffle(0).cycle()


data = sf.mix({domain: (endless(domain), counts["for_prune"]) for domain, counts in rows.items()})
loader = sf.Loader(data, batch_size=2)
validation = sf.ValidationSet(sf.load_mds(prepared / "eval" / "eval_merge"), batch_size=4, source_key="set")
reweighter = sf.DomainReweighter(target_loss=dict.fromkeys(rows, 8.0))  # Really, a larger model's losses.
model = common.tiny_gpt2()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)

parts = {"model": model, "optimizer": optimizer, "loader": loader}
if checkpoint.exists():
    for name, state in torch.load(checkpoint, weights_only=True).items():
        parts[name].load_state_dict(state)

for batch in loader:
    if batch.info.step >= args.steps:
        break
    model(**batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    common.log_hashes(args.out, sf.hash_lines(batch.info))
    if loader.step % EVALUATE_EVERY == 0:
        losses = validation.evaluate(model).by_source
        weights = reweighter.update(loader, losses, at_step=loader.step + 8)  # The soonest that a loader allows.
        report = {"step": loader.step, "losses": losses, "weights": weights}
        common.append(args.out / "evaluations.jsonl", json.dumps(report) + "\n")
        common.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
