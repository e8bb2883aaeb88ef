"""Algorithms written in tensor operations, which run on any device."""
