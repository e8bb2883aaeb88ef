"""Equivalent forms: each turns a problem into an inner one, which is tuned like any other."""
