from bench.launch.deployment import Launcher as Launcher  # moved
