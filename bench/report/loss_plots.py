from bench.report.plots import loss_curves as loss_curves  # moved
