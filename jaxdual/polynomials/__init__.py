"""Sparse polynomials, and the lattices of multi-indices on which a polynomial operator moves."""
