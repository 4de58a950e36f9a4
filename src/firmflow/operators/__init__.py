"""The measurement A: user-facing operators, and the linear maps that they bind to."""
