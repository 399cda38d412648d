"""Runs the real DeepSpeed on the job in a folder. It imports nothing of ours."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from deepspeed.runtime.data_pipeline.curriculum_scheduler import CurriculumScheduler
from deepspeed.runtime.data_pipeline.data_sampling.data_analyzer import DataAnalyzer
from deepspeed.runtime.data_pipeline.data_sampling.indexed_dataset import MMapIndexedDataset

folder = Path(sys.argv[1])
job = json.loads((folder / "job.json").read_text())
schedulers = map(CurriculumScheduler, job["schedules"])
difficulties = [[scheduler.update_difficulty(step) for step in range(1, 120)] for scheduler in schedulers]

analyzer = DataAnalyzer(
    torch.tensor(job["values"]),
    batch_size=64,
    metric_names=["m"],
    metric_functions=[lambda batch: batch.numpy()],
    metric_types=["single_value_per_sample"],
    metric_dtypes=[np.int64],
    save_path=str(folder / "theirs"),
)
analyzer.run_map()
analyzer.run_reduce()


def rows(prefix):
    dataset = MMapIndexedDataset(str(prefix), skip_warmup=True)
    return [dataset[i].tolist() for i in range(len(dataset))]


read = {who: {kind: rows(folder / who / "m" / f"m_{kind}") for kind in job["kinds"]} for who in ("ours", "theirs")}
(folder / "result.json").write_text(json.dumps({"difficulties": difficulties, **read}))
