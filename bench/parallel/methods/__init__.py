"""Methods that send less than the whole gradient in every step.

topk.py and local_sgd.py are written as a user's backend is, and import nothing but torch. So a copy of either
runs as it is, under `backend=custom backend.lossy=true`. engines.py makes an `Engine` of each.
"""
