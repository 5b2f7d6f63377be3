# BytePS's push-pull, called directly.
name: byteps
