"""What `python -m bench network` measures, and which hosts stand out in it."""
