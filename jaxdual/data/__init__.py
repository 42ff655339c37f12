"""Times and observations, from the forms in which people have them to arrays."""
