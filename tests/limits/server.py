"""Accepts every client, opens 32 MiB to it, and never takes a Send: `server.py FRONT OPTIONS`."""

import asyncio
import collections
import json
import logging
import sys

import iwarp
import iwarp.aio
from tests.soak.traffic import done


async def main(api, options):
    pd = iwarp.ProtectionDomain()
    remote = pd.register(b"!" * (32 << 20), remote_read=True).remote
    listener = await done(api.listen(pd=pd, private_data=remote.pack(), crc=False, **options))
    print(listener.address[1], flush=True)
    latest = collections.deque(maxlen=100)  # a dropped connection drops its Sends too
    while True:
        latest.append(await done((await done(listener.next_request())).accept()))


logging.basicConfig(format="%(name)s %(message)s")
asyncio.run(main(iwarp if sys.argv[1] == "blocking" else iwarp.aio, json.loads(sys.argv[2])))
