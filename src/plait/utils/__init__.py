"""Small helpers that know nothing of collectives."""
