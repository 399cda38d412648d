"""Kept until the branches that import it are merged."""

from ..core.samples import sample_maker as sample_maker
