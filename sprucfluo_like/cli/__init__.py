"""The `sprucfluo` command. Commands import the library when they run, so that help needs no torch."""
