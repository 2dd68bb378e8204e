"""Generates docs/api. See __main__.py."""
