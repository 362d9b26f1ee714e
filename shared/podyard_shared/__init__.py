"""What more than one service needs. Nothing here imports a service, or JAX.

A package may import only from those listed after it:

- `shell`: runs a control service's core, with its log, its lease and its requests.
- `daemon`: what every long-running process has: logs, /metrics and an exit code.
- `bus`: NATS: the connection, the streams, and the logs and snapshots in them.
- `fleet`: the hosts, what is taken of each, and where a job fits.
- `programs`: the four forms of program that users write.
- `settings`: the cluster's config file and topology file.
- `storage`: folders, `gs://` and `s3://` behind one interface.
- `topology`: the table of accelerators, and the geometry of slices.

The modules beside them each do one small thing for everybody: `documents` reads TOML, YAML and
JSON, `atomic` writes a file, `wording` makes a plural and `addresses` a HOST:PORT.
"""
