from bench.cli.study_lines import run_lines as run_checks  # moved

__all__ = ["run_checks"]
