"""`podyard.Map`: applying a function to every sample once, as a job or as an evaluation.

Words:

- A *pass* is one sweep over the dataset, a batch a step.
- A *column* is one leaf of the function's output, with the aggregate that the user chose for it.
- A *gathered* column keeps every row. The others are reduced to *totals*.
- A *record* is one partition's contribution to every column, in the form that workers exchange.
- A *shard* is a fixed number of gathered rows, written as one file when they outgrow memory.
- A partition is *skipped* when one of its samples fails and the program tolerates failures.
"""
