def allow_renaming() -> None:
    """Do nothing: `note_attempts` has seen to it."""
