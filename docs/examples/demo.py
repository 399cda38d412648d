"""Streams two compressed corpora, tokenizes and mixes them, stops, resumes, and checks the result.

The text is this Python's own manual and source code.
"""

import gzip
import json
import sysconfig
import tempfile
import time
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import zstandard
from transformers import AutoTokenizer

import sprucfluo_like as sf


def write_corpora(folder):
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    modules += [
        path for name in ("asyncio", "email", "idlelib") for path in sorted((modules[0].parent / name).glob("*.py"))
    ]
    source = [path.read_text("utf-8", "replace") for path in modules]
    for name, texts, compress in [
        ("manual-{}.jsonl.gz", list(topics.values()), gzip.compress),
        ("source-{}.jsonl.zst", source, zstandard.compress),
    ]:
        for shard in range(4):
            lines = "".join(json.dumps({"text": text}) + "\n" for text in texts[shard::4])
            (folder / name.format(shard)).write_bytes(compress(lines.encode()))
        print(f"wrote {name.format('{0..3}')}: {len(texts)} documents, {sum(map(len, texts)) / 1e6:.1f} MB")


def load_tokenizer():
    try:
        return AutoTokenizer.from_pretrained("openai-community/gpt2")
    except OSError:
        from tokenizers import ByteLevelBPETokenizer
        from transformers import PreTrainedTokenizerFast

        print("the model hub can't be reached, so a small tokenizer is trained instead of GPT-2's")
        trained = ByteLevelBPETokenizer()
        trained.train_from_iterator(topics.values(), special_tokens=["<eos>"], show_progress=False)
        return PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="<eos>")


def recipe(folder, tokenizer):
    manual = sf.load_corpus(folder / "manual-{0..3}.jsonl.gz").seeded_shuffle(0)
    source = sf.load_corpus(folder / "source-{0..3}.jsonl.zst").seeded_shuffle(0)
    manual = manual.then(sf.tokenize_and_group_texts, tokenizer=tokenizer, seq_len=1024)
    source = source.then(sf.tokenize_and_group_texts, tokenizer=tokenizer, seq_len=1024)
    return sf.mix({"manual": (manual.cycle(), 1), "source": (source, 9)}, seed=0, on_exhausted="stop")


def main(folder):
    write_corpora(folder)
    tokenizer = load_tokenizer()
    print("back end: {}, since {}".format(*sf.tokenizer_backend(tokenizer)))

    start = time.perf_counter()
    unbroken = list(recipe(folder, tokenizer))
    seconds = time.perf_counter() - start
    print(f"\none pass: {len(unbroken):,} rows of 1024 at {len(unbroken) * 1024 / seconds:,.0f} tokens per second")
    print(f"the first row begins {tokenizer.decode(unbroken[0]['input_ids'][:20])!r}")

    iterator = iter(recipe(folder, tokenizer))
    before = list(islice(iterator, len(unbroken) // 3))
    saved = json.dumps(iterator.state_dict())
    print(f"\nstopped after {len(before):,} rows; the state is {len(saved):,} bytes of JSON")

    after = list(recipe(folder, tokenizer).resume(json.loads(saved)))
    if [row["input_ids"].tolist() for row in before + after] != [row["input_ids"].tolist() for row in unbroken]:
        raise SystemExit("the resumed stream differs from the unbroken one")
    print(f"resumed for {len(after):,} more rows: identical to the unbroken pass")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
