"""Adapters for other libraries. Each module imports its library, which is an optional extra."""
