"""What `jaxdual.program` does to a traced function: it is rewritten to a plain form, checked, and given a key."""
