import contextlib
import os
import socket
from itertools import cycle, islice

# The kernel gives out ports from 32768 on, so another socket could take one of those before the
# test's server has bound it. Each test process has a range of its own below them.
_RANGE_SIZE = 1000
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
_FIRST = 20_000 + (os.getppid() + _WORKER) % 12 * _RANGE_SIZE
_ports = cycle(range(_FIRST, _FIRST + _RANGE_SIZE))


def free_ports(count):
    return list(islice(filter(_is_free, _ports), count))


def _is_free(port):
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False
