"""`podyard.Stream`: data that has no index, and is read in order.

    iterators   one interface for Grain's, Hugging Face's and users' own streams
    probe       a first look at a stream, as the program loads
    batches     each step's rows, and where the stream stands after them
    agreement   the same for the whole gang, and the step at which the stream ends

Words:

- A *shard* is one of a stream's independent sequences of samples. It fills a fixed range of each
  batch's rows, and is read by whichever workers need any of those.
- A shard's *position* is its iterator's state, pickled. Iterators run ahead of the steps, so the
  position is noted after each step's rows, and a snapshot takes that of its own step.
"""
