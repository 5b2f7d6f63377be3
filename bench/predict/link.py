from bench.predict.step_time import LinkCosts

Link = LinkCosts
