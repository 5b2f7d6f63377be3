# The ranks train apart, and average their weights every few updates. Lossy.
name: local_sgd
