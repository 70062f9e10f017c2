"""Adasum for PyTorch, on any process group."""
