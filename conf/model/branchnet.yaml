# A small net with batch norm, dropout and a branch that is often skipped.
name: branchnet
