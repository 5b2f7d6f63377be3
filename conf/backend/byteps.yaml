# BytePS's push-pull, in buckets that overlap the backward pass.
name: byteps
