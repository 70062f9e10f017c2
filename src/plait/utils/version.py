"""The version, in a module that every layer may import. The build reads it here."""

__version__ = "0.2.0"
