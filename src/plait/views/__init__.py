"""Schedules, topologies and prices as text and as pictures."""
