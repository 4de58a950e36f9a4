"""The estimator for volumes, which has its own network and weights."""
