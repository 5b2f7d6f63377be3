from bench.verify.replay.traffic import sent_by_connection as sent_by_connection  # moved
