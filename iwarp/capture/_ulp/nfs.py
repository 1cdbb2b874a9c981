"""NFS versions 3 (RFC 1813) and 4 (RFC 7530, 8881, 7862): a call's name, and its status.

Version 3 reads and sets access control lists through a second program, NFSACL.
"""

import struct
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

from iwarp.capture._ulp.xdr import Reader

_NFS, _CALLBACK = 100003, 0x40000000  # the second is the client's choice, and this is Linux's
_NFSACL = 100227
_MAX_OPERATIONS = 64


def _numbered(first: int, names: str) -> dict[int, str]:
    return {number: name for number, name in enumerate(names.split(), first) if name != "-"}


_PROCEDURE_NAMES = """
    NULL GETATTR SETATTR LOOKUP ACCESS READLINK READ WRITE CREATE MKDIR SYMLINK MKNOD REMOVE RMDIR
    RENAME LINK READDIR READDIRPLUS FSSTAT FSINFO PATHCONF COMMIT
"""
_OPERATION_NAMES = """
    ACCESS CLOSE COMMIT CREATE DELEGPURGE DELEGRETURN GETATTR GETFH LINK LOCK LOCKT LOCKU LOOKUP
    LOOKUPP NVERIFY OPEN OPENATTR OPEN_CONFIRM OPEN_DOWNGRADE PUTFH PUTPUBFH PUTROOTFH READ
    READDIR READLINK REMOVE RENAME RENEW RESTOREFH SAVEFH SECINFO SETATTR SETCLIENTID
    SETCLIENTID_CONFIRM VERIFY WRITE RELEASE_LOCKOWNER BACKCHANNEL_CTL BIND_CONN_TO_SESSION
    EXCHANGE_ID CREATE_SESSION DESTROY_SESSION FREE_STATEID GET_DIR_DELEGATION GETDEVICEINFO
    GETDEVICELIST LAYOUTCOMMIT LAYOUTGET LAYOUTRETURN SECINFO_NO_NAME SEQUENCE SET_SSV
    TEST_STATEID WANT_DELEGATION DESTROY_CLIENTID RECLAIM_COMPLETE ALLOCATE COPY COPY_NOTIFY
    DEALLOCATE IO_ADVISE LAYOUTERROR LAYOUTSTATS OFFLOAD_CANCEL OFFLOAD_STATUS READ_PLUS SEEK
    WRITE_SAME CLONE GETXATTR SETXATTR LISTXATTRS REMOVEXATTR
"""
_ERROR_NAMES = """
    BADHANDLE - BAD_COOKIE NOTSUPP TOOSMALL SERVERFAULT BADTYPE DELAY SAME DENIED EXPIRED LOCKED
    GRACE FHEXPIRED SHARE_DENIED WRONGSEC CLID_INUSE RESOURCE MOVED NOFILEHANDLE
    MINOR_VERS_MISMATCH STALE_CLIENTID STALE_STATEID OLD_STATEID BAD_STATEID BAD_SEQID NOT_SAME
    LOCK_RANGE SYMLINK RESTOREFH LEASE_MOVED ATTRNOTSUPP NO_GRACE RECLAIM_BAD RECLAIM_CONFLICT
    BADXDR LOCKS_HELD OPENMODE BADOWNER BADCHAR BADNAME BAD_RANGE LOCK_NOTSUPP OP_ILLEGAL DEADLOCK
    FILE_OPEN ADMIN_REVOKED CB_PATH_DOWN BADIOMODE BADLAYOUT BAD_SESSION_DIGEST BADSESSION BADSLOT
    COMPLETE_ALREADY CONN_NOT_BOUND_TO_SESSION DELEG_ALREADY_WANTED BACK_CHAN_BUSY LAYOUTTRYLATER
    LAYOUTUNAVAILABLE NOMATCHING_LAYOUT RECALLCONFLICT UNKNOWN_LAYOUTTYPE SEQ_MISORDERED
    SEQUENCE_POS REQ_TOO_BIG REP_TOO_BIG REP_TOO_BIG_TO_CACHE RETRY_UNCACHED_REP UNSAFE_COMPOUND
    TOO_MANY_OPS OP_NOT_IN_SESSION HASH_ALG_UNSUPP - CLIENTID_BUSY PNFS_IO_HOLE SEQ_FALSE_RETRY
    BAD_HIGH_SLOT DEADSESSION ENCR_ALG_UNSUPP PNFS_NO_LAYOUT NOT_ONLY_OP WRONG_CRED WRONG_TYPE
    DIRDELEG_UNAVAIL REJECT_DELEG RETURNCONFLICT DELEG_REVOKED PARTNER_NOTSUPP PARTNER_NO_AUTH
    UNION_NOTSUPP OFFLOAD_DENIED WRONG_LFS BADLABEL OFFLOAD_NO_REQS NOXATTR XATTR2BIG
"""
PROCEDURES, OPERATIONS = _numbered(0, _PROCEDURE_NAMES), _numbered(3, _OPERATION_NAMES)
_ACL_PROCEDURES = _numbered(1, "GETACL SETACL GETXATTRDIR")
_ERRNOS = (
    _numbered(1, "PERM NOENT - - IO NXIO")
    | _numbered(17, "EXIST XDEV NODEV NOTDIR ISDIR INVAL - - - - FBIG NOSPC - ROFS MLINK")
    | _numbered(63, "NAMETOOLONG - - NOTEMPTY - - DQUOT STALE REMOTE")
)
_V4_ERRORS = _ERRNOS | _numbered(10001, _ERROR_NAMES) | {13: "ACCESS"}
ERRORS = {3: _V4_ERRORS | {13: "ACCES", 10002: "NOT_SYNC", 10008: "JUKEBOX"}, 4: _V4_ERRORS}

# How to pass over an operation's arguments: so many octets, an opaque, or a bitmap. The reading of
# a COMPOUND ends at one that is not here.
_OPAQUE, _BITMAP = -1, -2
_ARGUMENTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(["GETFH", "LOOKUPP", "PUTPUBFH", "PUTROOTFH", "RESTOREFH", "SAVEFH"], ()),
    **dict.fromkeys(["LINK", "LOOKUP", "PUTFH", "REMOVE"], (_OPAQUE,)),
    **dict.fromkeys(["NVERIFY", "VERIFY"], (_BITMAP, _OPAQUE)),
    "ACCESS": (4,),
    "CLOSE": (20,),
    "COMMIT": (12,),
    "DELEGRETURN": (16,),
    "GETATTR": (_BITMAP,),
    "READ": (28,),
    "RENAME": (_OPAQUE, _OPAQUE),
    "SEQUENCE": (32,),
    "SETATTR": (16, _BITMAP, _OPAQUE),
    "SETCLIENTID_CONFIRM": (16,),
}
_RESULTS = {"SEQUENCE": 36, "PUTFH": 0, "PUTROOTFH": 0, "LOOKUP": 0}  # what may precede a READ
# A COMPOUND is named after what it is for. These only prepare for that, or report on it.
_PREPARING = {"SEQUENCE", "PUTFH", "PUTPUBFH", "PUTROOTFH", "SAVEFH", "RESTOREFH", "GETFH"}
_INCIDENTAL = _PREPARING | {"GETATTR", "ACCESS"}


class Procedure(NamedTuple):
    program: int
    version: int
    number: int

    def name(self) -> str:
        if self.number == 0:
            return "NULL"
        if self[:2] == (_NFS, 3) and self.number in PROCEDURES:
            return PROCEDURES[self.number]
        if self[:2] == (_NFSACL, 3) and self.number in _ACL_PROCEDURES:
            return f"NFSACL {_ACL_PROCEDURES[self.number]}"
        if self == (_NFS, 4, 1):
            return "COMPOUND"
        if (self.program, self.number) == (_CALLBACK, 1):
            return "CB_COMPOUND"
        return f"program {self.program} version {self.version} procedure {self.number}"

    def arguments(self, reader: Reader) -> tuple[str, int]:
        """A better name if they give one, and the size of the data that is to be written."""
        name = self.name()
        if name == "COMPOUND":
            return _compound(reader)
        if name != "WRITE":
            return name, 0
        reader.skip_opaque()
        reader.skip(8)
        return name, reader.word()

    def results(self, reader: Reader) -> tuple[str | None, bool, int]:
        """The status, whether it is a failure, and the size of the data that was read."""
        name = self.name()
        if name == "NULL":
            return "SUCCESS", False, 0
        if name.startswith("program"):  # RPC delivered it, which does not say that it succeeded
            return None, False, 0
        version = 4 if name.endswith("COMPOUND") else 3
        if code := reader.word():
            error = ERRORS[version].get(code)
            return f"NFS{version}ERR_{error}" if error else f"NFS status {code}", True, 0
        octets = 0
        with suppress(struct.error):
            if name == "READ":
                reader.skip(84 * bool(reader.word()))  # the file's attributes
                octets = reader.word()
            elif name == "COMPOUND":
                octets = _octets_read(reader)
        return f"NFS{version}_OK", False, octets


def _compound(reader: Reader) -> tuple[str, int]:
    reader.skip_opaque()  # the tag
    reader.skip(4)
    names, octets = [], 0
    for _ in range(min(reader.word(), _MAX_OPERATIONS)):
        number = reader.word()
        names.append(name := OPERATIONS.get(number) or f"operation {number}")
        if name == "WRITE":  # its data may be in a chunk, so nothing after it can be found
            reader.skip(28)
            octets = reader.word()
        if name not in _ARGUMENTS:
            break
        for size in _ARGUMENTS[name]:
            if size == _OPAQUE:
                reader.skip_opaque()
            else:
                reader.skip(4 * reader.word() if size == _BITMAP else size)
    chief = [name for name in names if name not in _INCIDENTAL]
    chief = chief or [name for name in names if name not in _PREPARING][:1] or names[-1:]
    return "+".join([name for name, _ in groupby(chief)][:4]) or "COMPOUND", octets


def _octets_read(reader: Reader) -> int:
    reader.skip_opaque()
    for _ in range(min(reader.word(), _MAX_OPERATIONS)):
        name = OPERATIONS.get(reader.word(), "")
        reader.skip(4)  # its status
        if name == "READ":
            reader.skip(4)
            return reader.word()
        if name not in _RESULTS:
            break
        reader.skip(_RESULTS[name])
    return 0
