"""MoDA in OLMo-core."""
