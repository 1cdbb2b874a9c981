from iwarp.accel._python import crc32c as crc32c
from iwarp.accel._python import frame as frame
from iwarp.accel._python import gather as gather
from iwarp.accel._python import place as place
from iwarp.accel._python import scan as scan

def kernels() -> list[str]: ...
def use(name: str, /) -> None: ...
