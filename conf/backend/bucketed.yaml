# All-reduce by hand, in buckets that overlap the backward pass.
name: bucketed
