"""Expectations as small neural networks."""
