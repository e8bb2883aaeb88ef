"""Tuning in a process that can be replaced when a candidate takes it down."""
