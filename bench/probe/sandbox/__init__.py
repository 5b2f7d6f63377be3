"""The sandbox in which a user's script can change no real file, send nothing, and leave no process behind.

- `keeper` makes the namespaces, holds them, and lets the script's processes enter.
- `view` builds the copy-on-write view of all files that becomes the script's root folder.
- `preparations` works out which files of other owners that view must copy beforehand.
- `in_script` runs in the script's own processes, and notes what they try to write or reach.

Only the first two are needed for safety. The others keep the sandbox from standing in the script's way.
"""
