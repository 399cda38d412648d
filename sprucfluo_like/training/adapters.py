"""Adapters for torch's DataLoaders and for Accelerate."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset, IterDataPipe

from ..core.cursor import State
from ..core.foreign import as_pipe
from .batch import Batch
from .loader import Loader


class PipeDataset(IterableDataset[Any]):
    """A pipe as a plain IterableDataset, for DataLoader and StatefulDataLoader.

    Both wrap an IterDataPipe in a way that hides its state, and make starting an epoch a collective.
    """

    def __init__(self, pipe: IterDataPipe) -> None:
        self.pipe = as_pipe(pipe)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.pipe)


def accelerate_loader(accelerator: Any, pipe: IterDataPipe, batch_size: int, **options: Any) -> Loader:
    """A Loader for an Accelerate loop, to use instead of a prepared DataLoader.

    Its batches are on the accelerator's device, `accelerator.accumulate` follows its steps, and
    `save_state` and `load_state` include it. `options` are the Loader's.
    """
    loader = _AcceleratedLoader(accelerator, pipe, batch_size, options)
    accelerator.register_for_checkpointing(loader)
    return loader


class _AcceleratedLoader(Loader):
    def __init__(self, accelerator: Any, pipe: IterDataPipe, batch_size: int, options: dict[str, Any]) -> None:
        size = batch_size * accelerator.gradient_accumulation_steps * data_parallel_size(accelerator, options)
        super().__init__(pipe, batch_size, **{"global_batch_size": size, **options})
        self._accelerator = accelerator

    def __iter__(self) -> Iterator[Any]:
        accelerator = self._accelerator
        for batch in super().__iter__():
            assert self.info is not None
            accelerator.gradient_accumulation_steps, accelerator.step = self.batches_per_step, self.info.index
            self.info.loss_divisor /= self.batches_per_step  # `accelerator.backward` divides by that too.
            yield batch.to(accelerator.device) if isinstance(batch, Batch) else batch

    def state_dict(self) -> State:
        return self.gather_state_dict()  # Accelerate asks every rank, and keeps the first one's answer.


def data_parallel_size(accelerator: Any, options: dict[str, Any]) -> int:
    """`accelerator` is an Accelerator or TrainingArguments."""
    if options.get("group") is not None:
        return options["group"].size()
    if getattr(getattr(accelerator, "parallelism_config", None), "non_data_parallel_size", 1) > 1:
        raise ValueError("with tensor or context parallelism, give the Loader its data-parallel group=")
    return getattr(accelerator, "num_processes", None) or accelerator.world_size
