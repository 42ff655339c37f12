"""Choosing a plan for an expectation: by a search where values are known, and by rule where they are traced."""
