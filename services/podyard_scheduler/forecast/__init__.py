"""When will a waiting job start?

Nothing here changes the scheduler's state or does I/O. Long computations are generators that yield
wherever they can pause, so that `forecaster` can run them in slices between turns.

rollout
    A Monte Carlo simulation: the real planner, run forward on a copy of the state in several
    *scenarios*, each with other run times drawn for the jobs.
prediction
    What one rollout says of one job's start.
forecast
    The predictions for all the jobs that a rollout followed.
estimate
    What a user is told: a prediction blended with observed waits, and an 80% interval.
rule of thumb
    The estimate for a job that has no prediction.
"""
