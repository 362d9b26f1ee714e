"""The scheduler: which job runs when, at what size and on which devices."""
