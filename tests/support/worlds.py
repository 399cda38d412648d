"""Every rank of a job, in one process."""

import sprucfluo_like as sf

from .streams import plain, through_json


class World:
    """Ranks without a process group end with their own lanes, so this suits endless recipes."""

    def __init__(self, pipe, size, state=None, strict=True, **options):
        options = {"collate_fn": list, "prefetch": 0, **options}
        self.loaders = [sf.Loader(pipe, rank=rank, world_size=size, **options) for rank in range(size)]
        for loader in self.loaders if state else ():
            loader.load_state_dict(state, strict)
        self._iterators = [iter(loader) for loader in self.loaders]

    def batch(self, seen):
        """Adds every rank's next batch to `seen`, by (step, number in the step)."""
        for loader, iterator in zip(self.loaders, self._iterators, strict=True):
            next(iterator)
            for number, sample in zip(loader.info.positions, loader.info.samples, strict=True):
                assert (loader.info.step, number) not in seen
                seen[loader.info.step, number] = plain(sample)
        assert len({(loader.step, loader.info.ends_step) for loader in self.loaders}) == 1

    def run(self, seen, until):
        while self.loaders[0].step < until:
            self.batch(seen)
        return seen

    def set_weights(self, *arguments):
        for loader in self.loaders:
            loader.set_weights(*arguments)

    def state(self):
        return through_json([loader.state_dict() for loader in self.loaders])
