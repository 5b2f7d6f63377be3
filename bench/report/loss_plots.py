from bench.report.plots import curves_over_bands as curves_over_bands  # moved
from bench.report.plots import loss_curves as loss_curves  # moved
