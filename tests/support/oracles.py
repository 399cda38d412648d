"""The real Megatron and Mosaic, which `make test` installs apart from the environment."""

import os
import subprocess
import sys
import types
from pathlib import Path

FOLDER = Path(sys.prefix) / "oracles"


def run_with_oracles(script, *arguments):
    import pytest

    if not FOLDER.exists():
        pytest.skip(f"megatron-core and mosaicml-streaming are not in {FOLDER}; `make test` installs them")
    root = Path(__file__).resolve().parents[2]
    command = [sys.executable, "-m", script, *map(str, arguments)]
    environment = {**os.environ, "PYTHONPATH": str(root)}
    result = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr[-6000:]


def streaming():
    """For a process of its own, like `gpt_dataset`."""
    sys.path.append(str(FOLDER))
    sys.modules["streaming.vision"] = types.ModuleType("streaming.vision")  # It would import torchvision.
    import streaming

    return streaming


def indexed_datasets():
    sys.path.append(str(FOLDER))
    from megatron.core.datasets import indexed_dataset

    return indexed_dataset


def gpt_dataset(prefix, split, index, num_samples, seq_length, seed, cache):
    """Megatron's own. Without `cache`, its indexes are built and not saved."""
    data = indexed_datasets().IndexedDataset(str(prefix))
    import numpy as np
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import Split

    config = GPTDatasetConfig(
        random_seed=seed,
        sequence_length=seq_length,
        blend=([str(prefix)], None),
        split=split,
        path_to_cache=str(cache) if cache else "",
        tokenizer=types.SimpleNamespace(vocab_size=50257, eod=0, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    first, stop = (round(bound * len(data)) for bound in config.split_matrix[index])
    return GPTDataset(data, str(prefix), np.arange(first, stop, dtype=np.int32), num_samples, Split(index), config)
