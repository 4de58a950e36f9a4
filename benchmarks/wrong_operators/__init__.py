"""Seeded measurements whose specified operator differs mildly from the one that produced them."""
