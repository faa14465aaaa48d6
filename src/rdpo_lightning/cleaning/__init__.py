"""Applying review decisions and an audit's threshold to a copy of a data file."""
