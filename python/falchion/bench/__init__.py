"""Benchmarks beside PyTorch. `falchion bench` runs them."""
