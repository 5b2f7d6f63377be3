"""`bench.watch`: the checks that the ranks can make on each other, inside a loop whose intent is unknown.

context   `watch` itself, which checks its arguments
watcher   the listener of one block. It finds the optimizers, picks the steps to check, and guards all
trainee   one optimizer with its models, as this rank holds them
probe     the listener of one checked step, which gathers this rank's evidence, with gradients and losses
meeting   how the ranks share their evidence without ever holding up the training
verifier  applies the rules to it
watched   the result
"""
