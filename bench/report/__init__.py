"""Turns stored records into words, tables and plots. Nothing here needs torch.

Reading:
    collect      finds the records under some folders, and names those that are damaged
    runs         a `Run`, the `Repeats` of one config, and the ways to group them

Figures:
    speed        what one run's steps say: its sustained speed, stragglers, shifts and disturbance
    statistics   medians and ratios over launches, with their intervals
    ranking      the one rule by which a config counts as faster than another
    scaling      efficiency against one process, and the bandwidth of the exchange
    convergence  the time, steps and bytes to a target accuracy, by the seconds of one of the `clocks`
    answer/      how well a workload scales, what holds it back, and what to change

Tables and plots:
    table        the one kind of table, for the terminal and as Markdown, CSV and JSON
    latex        a table as LaTeX
    paper/       the compact table for a paper, with the columns that the user picks
    columns      the columns that any table may show of a config, and the tables of a sweep
    plots/       losses, accuracy, a check's errors, efficiency, bandwidth and the split of a step
    tensorboard  a run's curves as an event file

What the commands print and write:
    summary, checks        the summaries that end a run and a check
    network, predictions   the output of `network` and of `predict`
    compare                the command `compare`
    publish                the command `report`, with its tables in `sections`, its `page` and its `folder`

`checks` must not import pandas, and no module imports matplotlib before it draws.
"""
