"""Writes NumPy arrays straight into the memory of another process, which only adds them up."""

import multiprocessing

import numpy as np

import iwarp

SHAPE = (4, 1000, 250)


def summer(address: tuple[str, int]) -> None:
    frames = np.zeros(SHAPE)
    with iwarp.connect(*address) as conn, conn.register(frames, remote_write=True) as region:
        conn.send(region.remote.pack())
        conn.recv()  # a Send arrives after the Writes before it, so the frames are now in place
        conn.send(frames.sum(axis=(1, 2)))


def main() -> None:
    with iwarp.listen() as listener:
        process = multiprocessing.Process(target=summer, args=[listener.address])
        process.start()
        with listener.next_request(timeout=30).accept() as conn:
            remote = iwarp.RemoteBuffer.unpack(conn.recv().data)
            for index in range(SHAPE[0]):
                frame = np.full(SHAPE[1:], index + 1.0)
                conn.write(frame, remote[index * frame.nbytes :])
            conn.send(b"written")
            print("sums:", np.frombuffer(conn.recv().data).tolist())
        process.join()


if __name__ == "__main__":
    main()
