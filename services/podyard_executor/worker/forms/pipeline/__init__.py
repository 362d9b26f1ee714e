"""`podyard.Pipeline`: pipeline-parallel training, with GPipe's schedule (Huang et al., 2019).

Words:

- A *stage* is one of the functions that the user cut the model into, with its own parameters.
- A *group* is the devices that hold one stage, or the one device that holds several in a row.
- A *micro-batch* is a partition: the rows that go through the stages together.
- A *task* is one group's forward or backward pass over one micro-batch.
- A *cycle* is one tick of the schedule, in which each group does at most one task.
- The *bubble* is the share of a step in which groups have nothing to do.
"""
