"""From paths and URLs to checked, decompressed bytes."""
