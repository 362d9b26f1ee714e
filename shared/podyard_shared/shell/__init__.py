"""The I/O around a control service's pure core. It is the same for every service.

- A *core* decides. It is given *inputs* and the time, and returns a *turn*: the events to store,
  and the messages to send once they are stored (`core`).
- A *service* is a core with the verbs, reports and other logs that it wants to hear (`service`).
- Of the runs of one service, the *leader* takes turns (`turn_loop`). The others are *standbys*,
  which replay its log. The *lease* is the right to lead, and is held by appending to the log
  (`lease`). A leader whose append is refused has been *fenced*, and stands by again.
- A *cursor* is how far a service has read another service's log.
- A *probe* asks the NATS server whether anybody listens on a subject.

`main` goes through these states, `intake` turns requests into inputs, and `housekeeping` stores
snapshots and purges old records.
"""
