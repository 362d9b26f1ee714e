"""Facts about accelerators, and the geometry of TPU pods. No cluster's state is here.

- A *kind* is a model of accelerator, such as "v5e" or "h100".
- A *shape* is a size in chips along x, y and z. Only some shapes are legal for each kind.
- A *grid* is a pod's size in hosts along the same axes.
- A *box* is a slice of some shape laid on a grid, and its *origin* is its lowest host.
"""
