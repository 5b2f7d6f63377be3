"""Predicts a step's time on a cluster that the user does not have yet. Nothing here needs torch.

There are two ways, and both end in an `answer`. docs/predicting.md explains them and gives their errors.

From measured steps:
    extrapolation  fits a formula that knows neither the model nor the network

From a model and a network:
    settings       the keys of `predict`, and the work and the clusters that they describe
    profiles       when each layer's gradient is ready, and when it is needed again
    network_tests  reads what `network` or nccl-tests has measured
    cluster        the hosts, the backend's settings and the model's constants
    step_time      plays one step's exchange on the links
    calibration    the fitted constants, and the range around a prediction
    advice         tries every backend and size, and says which to take
"""
