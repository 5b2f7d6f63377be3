from bench.report.publish import draw_plots

draw = draw_plots
