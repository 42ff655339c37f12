"""All that touches the internals of JAX: tracers, traced programs, the polynomial reader, and derivative rules."""
