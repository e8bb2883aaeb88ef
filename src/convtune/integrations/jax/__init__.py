"""Turns the convolutions of a JAX program into Problems, and runs their plans inside XLA."""
