"""Builders and reference implementations that several test modules use. Fixtures are in fixtures.py."""
