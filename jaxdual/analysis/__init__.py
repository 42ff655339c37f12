"""What can be learned of an equation without solving it: its terms, where its paths go, and what could go wrong."""
