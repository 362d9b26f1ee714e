"""A program's state as named arrays: the one form that runners, snapshots and checkpoints share.

Nothing here knows a form of program, or where a state is kept.

    leaf        one array of the state, described by its path in the pytree, its dtype and shape
    manifest    all the leaves, in order, and the recipe
    bookmark    what changes with the steps and is no array, such as a stream's positions
    recipe      the settings that decide a job's result besides its arrays, such as the batch size
    box         a rectangular region of an array
    chunk       a box that is stored, read and checked as one unit
    lazy array  an array that may be too large for one host, and is read a box at a time
"""
