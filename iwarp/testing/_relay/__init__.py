"""The relay. An FPDU passes through these, in order:

relay         listens, and gives each connection a thread
legs          a connection's two sockets; the only part that reads or writes
conversation  finds the startup frames and the FPDUs, with no I/O
handshake     rewrites the startup frames
rules         chooses the FPDUs that get a fault; `faults` and `fields` read a fault's text
outbox        what waits to go to one side
"""
