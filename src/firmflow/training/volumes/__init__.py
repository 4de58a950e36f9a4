"""Training of the volume estimator on generated data."""
