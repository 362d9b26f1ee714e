"""The wire contract: all that crosses the bus or is stored in it. It does no I/O.

- A *message* is a struct that is sent or stored on its own, as JSON. Its class name is its stored
  `type`. A *value* is a struct inside a message. Both are in `base`.
- A *subject* is a message's address on the bus. `subjects` makes every one.
- A *verb* is a request that a user can make, such as "submit". The `*_verbs` modules have the
  requests and their replies, and `replies` has the refusal that any verb may get.
- An *event* is a decision that a service has stored in its log. `scheduler`, `layout` and
  `membership` have each service's events, and `records` has the form in which they are stored.
- A *report* is a message that is sent and never stored, such as a heartbeat (`hosts`) or a
  temperature (`telemetry`).

`job` is what a user asks for, `inventory` what hosts have, and `output` and `accounting` what a job
produces and costs. `states` has the legal changes of state, `limits` every size, and `parsing`
turns what people write into structs.

Released clients and stored logs depend on these names. Add a field with a default, and rename a
message only with `tag=`.
"""
