from bench.config.overrides import parse_settings as parse_settings  # moved
