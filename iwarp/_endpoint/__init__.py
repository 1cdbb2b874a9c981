"""All that the blocking and the asyncio front end share. Each part uses only those below it.

    connection   the methods of a Connection that never wait
    queue_pair   one connection's parts, from set-up to close
    verbs/       work on its way in: the calls that wait, and `post_*`
    cm/          connecting, listening and accepting
    transport/   the socket, its engine and its stream, until the socket is closed
    options      what the application chose
    queues/      waiting for completions and events; posted receives
    engine/      the data path of an established connection, in C and in Python
    runtime/     locks, waiting and handlers

`conn.write(data, remote)` makes a `Write` and gives it to `Engine.perform`, which mostly finishes
it at once. If not, `Calls.finish` waits for it.
"""
