"""Other builds than the usual one, each with a real mount. `./run matrix` runs these."""

import os
import shutil
from pathlib import Path

import pytest

from harness.package import INSTALLED, do_main_job, find_tool, installed, run, using
from harness.system import BUILD_DIR, REPOSITORY

pytestmark = [pytest.mark.long, pytest.mark.only_long]


@pytest.mark.parametrize("libfuse", ["system", "3.10", "3.18"])
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_a_compiler_and_a_libfuse(compiler, libfuse, node, data_path):
    environment = dict(os.environ)
    if libfuse != "system":
        prefix = os.environ.get(f"CKPTFS_FUSE_{libfuse.replace('.', '_')}_DIR")
        if not prefix:
            pytest.skip(f"no libfuse {libfuse}: ./run matrix installs it with micromamba")
        environment["PKG_CONFIG_PATH"] = f"{prefix}/lib/pkgconfig"
    # One directory for each compiler, so that only the code that sees libfuse is compiled again.
    build = Path(f"{BUILD_DIR}-matrix-{compiler}")
    options = [f"-DCMAKE_C_COMPILER={find_tool(compiler)}", "-DCKPTFS_WERROR=ON", "-U*FUSE*"]
    run("cmake", "-S", REPOSITORY, "-B", build, "-DBUILD_TESTING=OFF", *options, env=environment)
    run("cmake", "--build", build, "--parallel", os.cpu_count(), env=environment)

    [linked] = (line for line in run("ldd", build / "ckptfs").splitlines() if "libfuse" in line)
    assert ("/environments/" not in linked) if libfuse == "system" else (prefix in linked)
    with using(build / "ckptfs"):
        status = do_main_job(node)
    if libfuse == "3.10":
        assert status["data_path"] == "ordinary"
        assert data_path == "ordinary" or "libfuse" in status["data_path_reason"]
    elif libfuse == "3.18" or run("pkg-config", "--modversion", "fuse3") >= "3.14":
        assert status["data_path"] == data_path


@pytest.mark.root
def test_a_clone_builds_and_installs(new_node, scratch):
    """Of the last commit, so it finds a file that was never added."""
    find_tool("dpkg")
    clone = scratch / "clone"
    run("git", "clone", f"file://{REPOSITORY}", clone)
    built = run("./run", "package", cwd=clone, env=os.environ | {"CKPTFS_BUILD_DIR": "build"})
    deb = Path(shutil.copy(built.strip(), scratch))
    run("cmake", "--install", clone / "build-package", "--prefix", scratch / "prefix")
    shutil.rmtree(clone)

    with using(scratch / "prefix/bin/ckptfs"):
        do_main_job(new_node())
    shutil.rmtree(scratch / "archive")
    with installed(deb), using(INSTALLED):
        do_main_job(new_node())
