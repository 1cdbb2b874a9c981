"""An asyncio server that pulls each client's buffer with a Read and answers with its digest."""

import asyncio
import hashlib

from iwarp import aio


async def digest(conn: aio.Connection) -> None:
    async for message in conn:
        remote = aio.RemoteBuffer.unpack(message.data)
        data = await conn.read(remote)
        # As storage protocols do, the answer also takes the client's buffer out of our reach.
        await conn.send(hashlib.sha256(data).digest(), invalidate=remote)


async def ask(address: tuple[str, int], data: bytes) -> bool:
    async with aio.connect(*address) as conn:
        region = conn.register(data, remote_read=True)
        await conn.send(region.remote.pack())
        answer = await conn.recv()
        return answer.data == hashlib.sha256(data).digest() and not region.valid


async def main() -> None:
    async with aio.serve(digest) as server:
        answers = await asyncio.gather(
            *(ask(server.address, bytes([n]) * 50_000) for n in range(100))
        )
        print("right answers:", sum(answers))


if __name__ == "__main__":
    asyncio.run(main())
