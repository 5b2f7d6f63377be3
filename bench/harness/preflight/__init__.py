"""Code that is not ours first runs in a child, so that a mistake in it is bad input and no failed run."""
