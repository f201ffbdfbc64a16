"""Packs a build into a wheel: pack.py BUILD OUTPUT [ENVIRONMENT INIH_LICENCE].

The wheel holds no Python. pip puts the program in PREFIX/bin, and the libraries in
PREFIX/lib/ckptfs. With the conda ENVIRONMENT of the build, those include all that the program links
but glibc.
"""

import base64
import hashlib
import json
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]
[VERSION] = re.findall(r"project\(ckptfs VERSION (\S+)", (SOURCE / "CMakeLists.txt").read_text())
INFO = f"ckptfs-{VERSION}.dist-info"
DATA = f"ckptfs-{VERSION}.data"


def describe() -> str:
    return (
        f"Metadata-Version: 2.1\nName: ckptfs\nVersion: {VERSION}\n"
        "Summary: FUSE filesystem for training checkpoints\n"
    )


def run(*words: str | Path) -> str:
    return subprocess.check_output(words, text=True)


def linked(program: Path, environment: Path) -> dict[str, Path]:
    """By the names that they are loaded under."""
    found = re.findall(r"(\S+) => (/.*) \(0x", run("ldd", program))
    paths = {name: Path(path).resolve() for name, path in found}
    return {name: path for name, path in paths.items() if path.is_relative_to(environment)}


def relocate(library: bytes, environment: Path) -> bytes:
    """conda writes its prefix into a library's paths, such as that of fusermount3."""
    prefix = bytes(environment)
    return re.sub(
        re.escape(prefix) + rb"[^\0]*",
        lambda text: text[0].replace(prefix, b"/usr").ljust(len(text[0]), b"\0"),
        library,
    )


def copy_licences(libraries: set[Path], environment: Path, target: Path) -> None:
    for record in environment.glob("conda-meta/*.json"):
        package = json.loads(record.read_text())
        if libraries.isdisjoint(environment / name for name in package["files"]):
            continue
        info = Path(package["extracted_package_dir"]) / "info"
        folder = target / record.stem
        folder.mkdir(parents=True)
        # It names the licence and the source.
        shutil.copy(info / "about.json", folder)
        if (info / "licenses").exists():
            shutil.copytree(info / "licenses", folder, dirs_exist_ok=True)


def stage(build: Path, tree: Path, bundled: list[Path]) -> None:
    program = tree / DATA / "scripts/ckptfs"
    preloaded = tree / DATA / "data/lib/ckptfs/libckptfs-preload.so"
    for file in program, preloaded:
        file.parent.mkdir(parents=True)
        run("strip", "-o", file, build / file.name)
    if not bundled:
        return
    environment, inih_licence = bundled
    libraries = linked(program, environment)
    for name, path in libraries.items():
        library = preloaded.with_name(name)
        library.write_bytes(relocate(path.read_bytes(), environment))
        run("strip", library)
    copy_licences(set(libraries.values()), environment, tree / INFO / "licenses")
    shutil.copy(inih_licence, tree / INFO / "licenses/inih")
    # Unlike RUNPATH, RPATH comes before LD_LIBRARY_PATH, which may have other builds of these.
    run("patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../lib/ckptfs", program)
    run("patchelf", "--remove-rpath", preloaded)
    for file in program, preloaded:
        file.write_bytes(relocate(file.read_bytes(), environment))


def pack(tree: Path, tag: str, output: Path) -> Path:
    (tree / INFO).mkdir(exist_ok=True)
    (tree / INFO / "METADATA").write_text(describe())
    (tree / INFO / "WHEEL").write_text(f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n")
    path = output / f"ckptfs-{VERSION}-{tag}.whl"
    record = ""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for file in sorted(filter(Path.is_file, tree.rglob("*"))):
            digest = base64.urlsafe_b64encode(hashlib.sha256(file.read_bytes()).digest())
            name = file.relative_to(tree)
            record += f"{name},sha256={digest.decode().rstrip('=')},{file.stat().st_size}\n"
            wheel.write(file, name)
        wheel.writestr(f"{INFO}/RECORD", f"{record}{INFO}/RECORD,,\n")
    return path


def main() -> None:
    build, output, *bundled = (Path(word).resolve() for word in sys.argv[1:])
    system = "manylinux_2_28" if bundled else "linux"
    with tempfile.TemporaryDirectory() as tree:
        stage(build, Path(tree), bundled)
        print(pack(Path(tree), f"py3-none-{system}_{platform.machine()}", output))


if __name__ == "__main__":
    main()
