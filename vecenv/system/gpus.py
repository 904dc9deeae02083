"""Which of this machine's GPUs a UUID names."""

import subprocess


def index_of_gpu(uuid: str) -> str | None:
    """The GPU's number in PCI bus order, or None if the driver does not tell. A prefix will do."""
    query = ["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    rows = (line.partition(", ") for line in listing.stdout.splitlines())
    matches = [index for index, _, name in rows if name.startswith(uuid)]
    return matches[0] if len(matches) == 1 else None
