"""Chooses and applies a sharding for a module on a mesh."""
