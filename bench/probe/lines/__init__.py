"""Lockstep's part inside the processes of a user's launch line. It stops the line where it would start ranks.

The line really runs, so its shell and its launcher do all their own work. But each worker that it comes to
start is only described to Lockstep, which starts it in the line's place, with a log and a status of its own.

- messages.py has what such a process tells Lockstep, and `bench.launch.script.line` reads it.
- interception.py recognises a worker, or a program that trains with no launcher.
- launchers.py keeps the known launchers on this machine, and to the number of ranks that is wanted.

Every Python process of a line imports these, so they import nothing large.
"""
