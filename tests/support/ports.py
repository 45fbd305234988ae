"""What a process listens on."""

import psutil


def listening_ports(pid):
    """Returns the TCP and UDP ports of this process and its descendants."""
    process = psutil.Process(pid)
    return sorted(
        found.laddr.port
        for member in (process, *process.children(recursive=True))
        for found in member.net_connections("inet")
        if found.status in (psutil.CONN_LISTEN, psutil.CONN_NONE)
    )
