from bench.predict.extrapolation import FittedSteps

Fit = FittedSteps
