"""MoDA in torchtitan."""
