"""Builds a C++ library that pip can no longer install, such as BytePS or Horovod, on its first use.

- builder.py fetches a release, builds it once, and keeps it in the cache. Each library subclasses its class.
- patches.py applies our patches to the release.
- toolchain.py finds the compiler and ninja, and rules.py writes what they are to do.
"""
