"""The pure solve, and the one verdict on its error."""
