"""Models that learn. Run one with examples/run.sh NAME."""
