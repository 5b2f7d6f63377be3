"""What every other package needs of the operating system and of torch. It knows nothing of runs.

These modules do not import torch, and must stay so, since commands that need no torch use them:

    signals       Ctrl-C and the other signals that stop a command
    console       messages, progress bars, and the exit status for an error
    processes     forked children, deadlines and ports
    membership    a process's place in a job of torchrun, Slurm or mpirun
    namespaces    the kernel's calls behind the sandbox and the emulated hosts
    scratch       a launcher's temporary folder
    cache         the folder for builds and downloads, and fetching a release into it
    environment   what a record says of the machine
    patching      wrapping a library's function

These import it:

    devices       the CPU and a GPU behind one interface, and the global random generators
    gpus          finding the machine's GPUs and taking one
    heap          glibc's allocator: its settings and its count of bytes
    collectives   process groups, and bookkeeping between ranks
    tensors       reading, writing and hashing tensors of any type and layout
"""
