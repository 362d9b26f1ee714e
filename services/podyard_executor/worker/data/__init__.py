"""From a user's dataset to the arrays that a device computes on. Nothing here knows a form's step.

    sources -> samples -> shuffle -> batches (with fields) -> prefetch -> dispatch (with balance)

`streams` takes the place of the first four for data that has no index.

Words:

- A *sample* is one item of a dataset: a pytree of arrays. Each of its leaves is a *field*.
- A *source* is whatever a program gives as `data`, and a *dataset* is a view of it by sample.
- A *fingerprint* stands for a dataset's content, so that hosts and checkpoints can compare it.
- A *batch* is the samples of one step, across the whole job, stacked so that each is a *row*.
- A *partition* is a fixed range of a batch's rows, and the unit of work that moves between devices.
- A *run* is the consecutive partitions that one device is assigned in a step.
- A device's *cost* is the time that it takes for one partition, in seconds.
- A field's *distribution mode* says which rows of it a device sees: its own ("scatter"), or all,
  by reading them ("broadcast") or by receiving them from the others ("all_gather").
"""
