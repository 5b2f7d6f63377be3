# Your own, from scheduler.factory, which is enough by itself.
name: custom
