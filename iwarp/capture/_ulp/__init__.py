"""The upper layer protocols that run over RDMAP.

upper        recognises a connection's protocol, and hands each message to what reads it
decoder      the interface of a protocol: nvme, rpc (with nfs), smbd (with smb2), iser (scsi)
table        the open commands, paired with their responses and transfers
stalls       what held them up
"""
