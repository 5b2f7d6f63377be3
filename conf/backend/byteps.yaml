# BytePS's push-pull, tuned.
name: byteps
