"""Checked timings of collectives, for `plait bench`. Nothing here is public."""
