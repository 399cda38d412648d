"""From bytes to records. Of the modules here, only `megatron` is public."""
