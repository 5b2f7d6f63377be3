from bench.report.page import verdict_table

verdicts = verdict_table
