"""What must hold of any lossy method, whose definition is unknown.

By `delivery` its gradients must come to something, and by `drift` its replicas must not part for good. Both
read each step's `sketches`, and give their observations only at the end of the run.
"""
