"""The `sprucfluo` command."""
