"""A rule is a function from one step's evidence to observations. One with a memory is an object."""
