from refusals import refusal  # noqa: F401
