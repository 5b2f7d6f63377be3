"""The answer that opens a sweep's output: how well it scales, what holds it back, and what to change.

    schema      an answer as plain data
    rivals      the configs that one answer sets against each other, and the present one among them
    diagnosis   `answers`, which finds the efficiency and the bottleneck
    advice      the rules for what to change
    edits       the lines that make such a change in the user's script
    text        an answer in words, for the terminal and the page

docs/speed.md gives the rules in words.
"""
