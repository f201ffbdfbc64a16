"""The GPU library against NVIDIA's own headers and runtime, and the ways to install it."""

import errno
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from harness.gpu import FAKE_CUDA, gpu_read
from harness.system import BINARY, BUILD_DIR, REPOSITORY
from harness.workloads import require

GPU = REPOSITORY / "gpu"
USE_PACKAGE = """
import ckptfs_gpu, ckptfs_gpu._library as library, ctypes, os
target = ctypes.create_string_buffer(3)
span = library.Rows(os.open("input", os.O_RDONLY), 2, 3, ctypes.addressof(target), 1, 0)
library.Ring(library.HOST, "auto", 0, 0).read([span], 0, ctypes.c_int())
print(os.path.dirname(ckptfs_gpu.__file__), target.raw.decode())
"""


def run(*words, **popen):
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True, **popen)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def toolkit():
    prefix = Path(os.environ.get("CKPTFS_CUDA_DIR", "/usr/local/cuda"))
    for header in prefix.glob("targets/*/include/cufile.h"):
        return header.parents[1]
    pytest.skip(f"no CUDA toolkit with cuFile in {prefix}; CKPTFS_CUDA_DIR names another")


def runtime_of(toolkit):
    return min(toolkit.glob("lib/libcudart.so.*"))


@pytest.fixture
def checkout(scratch):
    """gpu/ with nothing around it."""
    ignored = shutil.ignore_patterns("build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(GPU, scratch / "checkout/gpu", symlinks=True, ignore=ignored)
    return scratch / "checkout"


def test_declarations_match_nvidias_headers(toolkit, scratch):
    includes = ["-I", GPU / "lib", "-I", toolkit / "include"]
    run("cc", "-DREAL_HEADERS", *includes, GPU / "tests/declarations.c", "-o", scratch / "real")
    assert run(BUILD_DIR / "gpu_declarations") == run(scratch / "real")


def test_nvidias_libraries_export_every_call(toolkit):
    wanted = set(re.findall(r"X\([^,]+, (cu\w+),", (GPU / "lib/nvidia_calls.h").read_text()))
    symbols = run("nm", "-D", "--defined-only", runtime_of(toolkit), toolkit / "lib/libcufile.so.0")
    exported = {line.split()[-1].split("@")[0] for line in symbols.splitlines() if line}
    assert {"cudaMemcpyAsync", "cuFileRead"} <= wanted <= exported


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="this machine has a driver")
def test_the_real_runtime_says_that_there_is_no_driver(toolkit, scratch):
    report = gpu_read(GPU / "CMakeLists.txt", scratch / "out", cuda=runtime_of(toolkit))
    assert report["errno"] == errno.ENODEV
    assert "no NVIDIA driver" in report["error"] or "no GPU is visible" in report["error"]


@pytest.mark.framework
def test_it_builds_alone_and_needs_only_libc(checkout):
    run("cmake", "-S", "gpu", "-B", "build", "-DCMAKE_BUILD_TYPE=Debug", cwd=checkout)
    run("cmake", "--build", "build", cwd=checkout)
    library = checkout / "build/libckptfs_gpu.so"
    needed = set(re.findall(r"NEEDED +(\w+)", run("objdump", "-p", library)))
    assert needed - {"libdl", "libpthread"} == {"libc"}
    exported = run("nm", "-D", "--defined-only", library).split()[2::3]
    calls = "abi", "close", "details", "open", "read", "read_rows"
    assert exported == [f"ckptfs_gpu_{name}" for name in calls]


def test_an_older_runtime_is_tried_if_the_driver_is_too_old(scratch, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(scratch))
    monkeypatch.setenv("FAKE_CUDA_TOO_NEW", "so.13")
    shutil.copy(FAKE_CUDA, scratch / "libcudart.so.13")
    read = partial(gpu_read, GPU / "CMakeLists.txt", scratch / "out", method="buffered", cudart="")
    if "libcudart" not in run("/sbin/ldconfig", "-p"):
        assert "CUDA error 35" in read()["error"]
    shutil.copy(FAKE_CUDA, scratch / "libcudart.so.12")
    assert read()["bytes"] == (GPU / "CMakeLists.txt").read_bytes()


@pytest.mark.plain
def test_a_runtime_that_a_wheel_has_renamed_is_found(scratch, monkeypatch):
    monkeypatch.setenv(
        "LD_PRELOAD", str(shutil.copy(FAKE_CUDA, scratch / "libcudart-d0da.so.11.0"))
    )
    report = gpu_read(GPU / "CMakeLists.txt", scratch / "out", method="buffered", cudart="")
    assert report["bytes"] == (GPU / "CMakeLists.txt").read_bytes()


def check(checkout, *words, **variables):
    command = ["sh", checkout / "gpu/check", "--dir", checkout, "--rounds", 1, *words]
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": ""} | variables
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)


@pytest.mark.framework
@pytest.mark.timeout(300)
def test_the_check_is_rehearsed_with_nothing_but_its_folder(checkout):
    require("torch", "safetensors")
    result = check(checkout, "--device", "cpu", "--mib", 16, "--ckptfs", BINARY)
    assert result.returncode == 0 and "PASSED" in result.stdout, result.stdout + result.stderr
    assert "- direct, from a mount: ran: 100% O_DIRECT" in result.stdout
    assert "cufile, from a plain file: DID NOT RUN, because the destination" in result.stdout
    assert result.stdout.endswith("NOT PROVEN: cufile, from a plain file; cufile, from a mount\n")
    assert len(result.stdout.splitlines()) < 50 and os.listdir(checkout) == ["gpu"]

    result = check(checkout, CKPTFS_GPU_CUDART="/nowhere")
    assert result.returncode == 1 and "needs a GPU" in result.stderr


@pytest.mark.framework
@pytest.mark.parametrize("victim", ["SIGSEGV, os.getpid()", "SIGHUP, os.getppid()"])
def test_the_check_cleans_up_after_a_crash_or_a_hangup(checkout, victim):
    number, process = victim.split(", ")
    worker = f"import os, signal, time; os.kill({process}, signal.{number}); time.sleep(60)"
    (checkout / "gpu/checks/worker.py").write_text(worker)
    result = check(checkout, "--ckptfs", BINARY)
    assert result.returncode == 1 and "Mount: by" in result.stdout and "FAILED" in result.stdout
    assert os.listdir(checkout) == ["gpu"]


@pytest.mark.framework
@pytest.mark.timeout(300)
def test_the_check_fails_for_a_library_that_is_wrong(checkout):
    require("torch", "safetensors")
    faults = {
        "read.c": ("window + from, length", "window + from, length - (alignment == 1)"),
        "source.c": ("= &job->report.direct_bytes", "= &job->report.cufile_bytes"),
    }
    for name, (right, wrong) in faults.items():
        path = checkout / "gpu/lib" / name
        assert right in path.read_text()
        path.write_text(path.read_text().replace(right, wrong))
    result = check(checkout, "--device", "cpu", "--ckptfs", "/nowhere")
    assert result.returncode == 1 and "Mount: none" in result.stdout
    assert re.search("buffered, from a plain file: FAILED: .* differs", result.stdout)
    assert re.search("direct, from a plain file: FAILED: .* no reason", result.stdout)


@pytest.mark.framework
@pytest.mark.long
@pytest.mark.parametrize(
    "source", ["wheel", *(pytest.param(s, marks=pytest.mark.only_long) for s in ("folder", "git"))]
)
def test_pip_installs_the_package(checkout, scratch, source):
    require("pip", "setuptools")
    pip = [sys.executable, "-m", "pip"]
    offline = ["--no-index", "--no-build-isolation", "--no-cache-dir"]
    what = checkout / "gpu/python"
    if source == "git":
        git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in ["init"], ["add", "."], ["commit", "-m", "All"]:
            run(*git, *command)
        what = f"git+file://{checkout}#subdirectory=gpu/python"
    if source == "wheel":
        run(*pip, "wheel", *offline, "-w", scratch, what)
        [what] = scratch.glob("ckptfs_gpu-*-py3-none-linux_*.whl")
    run(*pip, "install", *offline, "--target", scratch / "site", what)
    shutil.rmtree(checkout)

    (scratch / "input").write_text("abcdefg")
    environment = os.environ | {"PYTHONPATH": str(scratch / "site"), "CKPTFS_GPU_LIBRARY_DIR": ""}
    output = run(sys.executable, "-c", USE_PACKAGE, cwd=scratch, env=environment)
    assert output == f"{scratch}/site/ckptfs_gpu cde\n"
    assert (scratch / "site/ckptfs_gpu/py.typed").exists()
