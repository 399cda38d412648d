"""What feeding from raw text costs a GPT-2 training step on a CUDA device."""

import time
from itertools import islice, repeat

import torch

from .harness import CORES, SEQ_LEN, gpt2, race, report

BATCH, WARM_UP, STEPS = 32, 10, 150


def train(files, options):
    """`options` are the Loader's. With None, the first batch stays on the device and is used again."""
    from transformers import GPT2Config, GPT2LMHeadModel

    import sprucfluo_like as sf

    model = GPT2LMHeadModel(GPT2Config(use_cache=False)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    documents = sf.load_corpus(files, shuffle_files=0, interleave=4).cycle().seeded_shuffle(1, 1000)
    batches = iter(sf.Loader(documents.then(sf.tokenize_and_group_texts, gpt2(), SEQ_LEN), BATCH, **options or {}))
    if options is None:
        first = next(batches).to("cuda")
        batches.close()
        batches = repeat(first)

    def step():
        start = time.perf_counter()
        batch = next(batches).to("cuda")
        waited = time.perf_counter() - start
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # The device is idle from here on, so no wait hides behind its queue.
        return waited

    waits = (step() for _ in repeat(None))
    sum(islice(waits, WARM_UP))
    start, waited = time.perf_counter(), sum(islice(waits, STEPS))
    seconds = time.perf_counter() - start
    return {"rate": STEPS * BATCH * SEQ_LEN / seconds, "seconds": seconds, "percent waiting": 100 * waited / seconds}


def run(files, scratch):
    if not torch.cuda.is_available():
        print("  not measured: there is no CUDA device")
        return
    print(" ", torch.cuda.get_device_name())
    loaders = {"pinned": {"pin_memory": True}, "not pinned": {}, "no prefetch": {"prefetch": 0}}
    contenders = {"one batch, on the device": None, **loaders}
    resident, *fed = race(
        {name: (train, files, options) for name, options in contenders.items()}, 2, len(CORES)
    ).values()
    for name, figures in zip(loaders, fed, strict=True):
        report(f"{name}: percent of a step spent waiting for data", figures["percent waiting"])
        report(f"{name}: speed / no loading at all", figures["rate"] / resident["rate"])
