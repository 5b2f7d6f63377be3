# All-reduce by hand, in buckets that overlap the backward and the next forward pass.
name: bucketed
