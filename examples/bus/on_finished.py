"""Print a line for every job that ends, even one that ends while this program is not running.

    python on_finished.py tls://nats:4222 --creds admin/admin.nk --ca admin/ca.pem

It needs only nats-py, and an admin's credentials. The server remembers how far it has got. A job
is reported at least once, so whatever `react` does must be safe to repeat.
"""

import argparse
import asyncio
import json
import ssl

import nats
from nats.js.api import ConsumerConfig

STREAM, SUBJECT = "PODYARD_SCHEDULER", "podyard.v1.log.scheduler"


def react(event):
    print(event["job_id"], event["state"], json.dumps(event["reason"]), flush=True)


async def events_of(js, message):
    """A large turn has several parts, and counts only once its last is stored."""
    record, sequence = json.loads(message.data), message.metadata.sequence.stream
    if record["part"] < record["parts"] - 1:
        return []
    events = []
    for earlier in range(sequence - record["part"], sequence):
        events += json.loads((await js.get_msg(STREAM, earlier)).data)["events"]
    return events + record["events"]


async def main(options):
    secure = options.url.startswith("tls://")
    client = await nats.connect(
        options.url,
        nkeys_seed=options.creds,
        tls=ssl.create_default_context(cafile=options.ca) if secure else None,
        tls_handshake_first=secure,
        max_reconnect_attempts=-1,
    )
    js = client.jetstream()
    # With one record out at a time, a repeated one cannot overtake a newer one.
    config = ConsumerConfig(max_ack_pending=1, ack_wait=5)
    subscription = await js.pull_subscribe(SUBJECT, options.name, STREAM, config)
    while True:
        try:
            (message,) = await subscription.fetch(timeout=2)
            for event in await events_of(js, message):
                ended = event.get("state") in ("completed", "failed", "cancelled")
                if event["type"] == "StateChanged" and ended:
                    react(event)
            await message.ack_sync()
        except (TimeoutError, nats.errors.NoRespondersError):
            await asyncio.sleep(0.1)  # Nothing has happened, or the server is away.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("url")
    parser.add_argument("--creds", help="an admin's nkey seed")
    parser.add_argument("--ca", help="the cluster's certificate authority")
    parser.add_argument("--name", default="on-finished", help="under which its place is kept")
    asyncio.run(main(parser.parse_args()))
