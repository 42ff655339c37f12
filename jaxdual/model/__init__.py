"""The model, and the question that is asked of it."""
