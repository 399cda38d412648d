"""Fixed sets per domain: list, tokenize, sample and merge, here, in a SLURM array or on Ray."""
