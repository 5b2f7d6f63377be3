"""The rules that need a twin, or a script's loaders. Those that `watch` shares are in `verify/rules`."""
