from bench.records.files import has_column as has_column  # moved
