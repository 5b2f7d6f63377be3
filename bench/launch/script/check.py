from bench.launch.check.launches import check_script as check_script  # moved
