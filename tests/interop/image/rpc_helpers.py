"""Stands in, inside the guest, for the two daemons that NFS version 3 needs to start.

rpcbind (RFC 1833) is told of every service, and says yes. mountd (RFC 1813 appendix I) hands out
the export's file handle, which is the argument, in hex. Neither is reached over RDMA.
"""

import socketserver
import struct
import sys

PORT, MOUNT, MNT, AUTH_SYS = 111, 100005, 1, 1
LAST_FRAGMENT = 1 << 31


def results(program, procedure):
    if procedure == 0:
        return b""
    if (program, procedure) != (MOUNT, MNT):
        return struct.pack(">I", True)
    handle = bytes.fromhex(sys.argv[1])
    return struct.pack(f">II{len(handle) + 3 & ~3}sII", 0, len(handle), handle, 1, AUTH_SYS)


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        while mark := self.rfile.read(4):
            call = self.rfile.read(int.from_bytes(mark) - LAST_FRAGMENT)
            xid, program, procedure = struct.unpack_from(">I8xI4xI", call)
            reply = struct.pack(">II16x", xid, 1) + results(program, procedure)
            self.wfile.write((LAST_FRAGMENT + len(reply)).to_bytes(4) + reply)


socketserver.ThreadingTCPServer.allow_reuse_address = True
with socketserver.ThreadingTCPServer(("127.0.0.1", PORT), Handler) as server:
    print("listening", flush=True)
    server.serve_forever()
