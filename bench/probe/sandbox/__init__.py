"""The sandbox in which a user's script can change no real file, send nothing, and leave no process behind.

Only `keeper` and `view` are needed for safety. The others keep it from standing in the script's way.
"""
