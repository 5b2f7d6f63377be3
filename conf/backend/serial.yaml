# One plain process that plays every rank: the reference.
name: serial
