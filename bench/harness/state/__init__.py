"""All that a user's model remembers besides its weights, so that a pass can be repeated or a run resumed.

graph         finds the objects in which a model can keep state, and reads and writes each kind
attributes    snapshots of those objects, and their changes since the model was built
encoding      those changes as JSON, for checkpoints and for other ranks
"""
