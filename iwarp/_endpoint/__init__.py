"""All that the blocking and the asyncio front end share. Each part uses only those below it.

    connection   the methods of a Connection that never wait
    queue_pair   one connection's parts, from set-up to close
    verbs/       work on its way in: the calls that wait, and `post_*`
    cm/          connecting, listening and accepting
    transport/   the socket, joined to the state machine
    options      what the application chose
    queues/      results on their way out
    runtime/     locks, waiting and handlers

`conn.write(data, remote)` makes a `Write` and gives it to `Calls.perform`. That calls
`Transport.post`, which queues it in the state machine. `Transport.progress` then sends the records
that the state machine frames, and the call waits until the Write is done.
"""
