"""The training loader and what goes with it."""
