"""Decisions on disk: one JSON file each, written by atomic rename, with no locks."""
