# All-reduce by hand, tensor by tensor.
name: allreduce
