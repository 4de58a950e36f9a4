"""Generators of training batches. Each example is a function of (seed, step, index in the batch)."""
