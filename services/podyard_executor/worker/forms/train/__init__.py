"""`podyard.Train`: data-parallel training whose result is the same, to the bit, at any size.

Every device holds the whole state. It computes the gradients of its own partitions, all devices add
them up in one fixed order, and each then applies the same update.

Words:

- The *model* is the parameters and any mutable state, without the optimizer's state.
- *Mutable state* is what the loss itself updates, such as batch statistics.
- A *bucket* is an array that is added and sent: one large gradient, or several small ones.
- A *full-batch field* is a field of which every partition's loss sees all rows.
"""
