"""Which of this machine's GPUs a UUID names."""

import subprocess


def index_of_gpu(uuid: str) -> str | None:
    """Its number in the order of the PCI bus, if the driver tells. A prefix may stand for it."""
    query = ["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    rows = (line.partition(", ") for line in listing.stdout.splitlines())
    matches = [index for index, _, name in rows if name.startswith(uuid)]
    return matches[0] if len(matches) == 1 else None
