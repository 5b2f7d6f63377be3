from bench.records.formats import stored_secrets as stored_secrets  # moved
