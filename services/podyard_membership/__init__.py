"""The membership service: who is alive, and when a generation ends and the next starts.

It reads layout's placements and executors' heartbeats, and sends each host its whole desired state.
`core` is the way in. Its decisions are functions of a `TurnContext`, by subject: `liveness`,
`quarantine` and `pod_coordinates` for hosts, `jobs` for each job, and `verbs` for admins' requests.
The words that they use:

- A *turn* is one call of `decide`. A *round* is a turn that also looks at every host and job, for
  what time alone has changed.
- A job's *shares* are the hosts that layout has given it. Its *members* are the hosts of its live
  generation. When the two differ, a new generation is due.
- A *keeper* is a host with no share that stays to hold snapshots. It *mirrors* a job's only worker
  by copying each new snapshot.
- The *source* of a generation is the snapshot or checkpoint that it starts from.
- A checkpoint is *committed* once it is in this service's log. Its writer becomes the *pruner*,
  which removes those that are no longer kept.
- A *stall* is a generation that died without passing the job's best step.
- A *hold* is a drain or a quarantine of a host, and makes its jobs leave. A *cordon* only keeps
  new jobs off.
- A job that layout has *withdrawn* is *settled* once no process is left and its state is saved.
"""
