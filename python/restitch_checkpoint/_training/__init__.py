"""Saving, loading and resharding from inside a PyTorch job. Everything here imports torch."""
