"""Choosing an algorithm, and how the engine is to run it."""
