"""The scheduler: which job runs when, at what size and on which devices.

Each line imports only from the lines below it, and import-linter checks that.

    service               the scheduler as the shell runs it
    forecaster, metrics/, what runs beside the core: start-time forecasts, Prometheus series,
      storage/            and users' access to JetStream
    core                  one turn: take the inputs, make a pass, answer
    inputs/, reports/     from requests and other services' events to our events; read-only answers
    forecast/             when a waiting job will start
    planning/             one pass: order, backfill, preemption, resizing
    state/                what is stored, and the index over it
    wording               phrases that reasons share
"""
