"""Sample paths, and expectations from them."""
