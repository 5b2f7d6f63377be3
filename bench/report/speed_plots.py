from bench.report.plots import bandwidth_curves as bandwidth_curves  # moved
from bench.report.plots import efficiency_curves as efficiency_curves  # moved
