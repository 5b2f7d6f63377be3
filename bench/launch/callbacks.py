from bench.launch.worker import callbacks_for as callbacks_for  # moved
