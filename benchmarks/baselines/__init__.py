"""Third-party methods. Each is a `Baseline`: a function of a case and at most one hyperparameter."""
