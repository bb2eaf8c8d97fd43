"""The `flash` backend: flash-attn 4 or 2 for the sequence part."""
