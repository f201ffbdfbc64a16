"""What pip calls to build the project (PEP 517)."""

import subprocess
from pathlib import Path

from pack import VERSION, describe


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    built = subprocess.check_output(["bash", "scripts/wheel.sh", wheel_directory], text=True)
    return Path(built.strip()).name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    """Of the last commit."""
    name = f"ckptfs-{VERSION}"
    about = f"--add-virtual-file={name}/PKG-INFO:{describe()}"
    output = f"--output={sdist_directory}/{name}.tar.gz"
    subprocess.run(["git", "archive", f"--prefix={name}/", about, output, "HEAD"], check=True)
    return f"{name}.tar.gz"
