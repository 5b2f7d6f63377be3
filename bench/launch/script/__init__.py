"""Launches a user's script for `check`: on its ranks, and as their twin."""
