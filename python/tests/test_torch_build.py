"""Compiling the PyTorch backend. It needs no GPU, and no PyTorch that can be imported.

HOLDFAST_TORCH_DIRS lists `torch` folders, oldest first and separated by colons. Each needs only
version.py, include, and libc10, libc10_cuda and libtorch_cpu in lib.
"""

import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import holdfast
from holdfast._torch_build import backend_for

FOLDERS = [Path(each) for each in os.environ.get("HOLDFAST_TORCH_DIRS", "").split(":") if each]
needs_torch = pytest.mark.skipif(not FOLDERS, reason="needs torch folders in HOLDFAST_TORCH_DIRS")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/holdfast"


def empty_torch(parent, release):
    root = parent / "torch"
    root.mkdir()
    (root / "version.py").write_text(f"__version__ = '{release}'\n")
    return root


def symbols(option, *libraries):
    command = ["nm", "--dynamic", "--format=just-symbols", option, *libraries]
    return set(subprocess.check_output(command, text=True).split())


@needs_torch
@pytest.mark.timeout(300)
@pytest.mark.parametrize("index", [0, -1], ids=["oldest", "newest"])
def test_the_backend_is_compiled_once(index, cache, tmp_path, monkeypatch):
    root = FOLDERS[index]
    log = tmp_path / "runs"
    compiler = tmp_path / "compiler"
    compiler.write_text(f'#!/bin/sh\necho "$@" >>"{log}"\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))

    with ThreadPoolExecutor() as threads:
        (backend,) = set(threads.map(backend_for, [root, root]))
    assert backend.parent == cache
    runs = log.read_text()
    assert runs.count("-shared") == 1
    assert backend_for(root) == backend
    assert log.read_text() == runs

    entry_points = {"holdfast_torch_install", "holdfast_torch_prepare_to_receive"}
    assert entry_points <= symbols("--defined-only", backend)
    # The linker lets a shared library use what nothing defines.
    libraries = [root / f"lib/lib{name}.so" for name in ("c10", "c10_cuda", "torch_cpu")]
    libraries.append(Path(holdfast.__file__).with_name("libholdfast.so.0"))
    unknown = symbols("--undefined-only", backend) - symbols("--defined-only", *libraries)
    assert [name for name in unknown if re.search("c10|N2at|holdfast", name)] == []


@needs_torch
@pytest.mark.parametrize(
    ("header", "owner", "function"),
    [
        ("c10/cuda/CUDACachingAllocator.h", "CUDAAllocator", "somethingNew"),
        ("c10/core/CachingDeviceAllocator.h", "DeviceAllocator", "recordStream"),
        ("ATen/core/CachingHostAllocator.h", "HostAllocator", "something_new"),
    ],
)
def test_a_new_virtual_function_is_refused(header, owner, function, cache, tmp_path):
    root = empty_torch(tmp_path, "2.99.0")
    shutil.copytree(FOLDERS[-1].resolve() / "include", root / "include", copy_function=os.symlink)
    file = root / "include" / header
    text, count = re.subn(
        rf"\b{owner} : public [\w:]+ {{",
        rf"\g<0> virtual void {function}(int, int, int) {{}}",
        file.read_text(),
    )
    assert count == 1
    file.unlink()
    file.write_text(text)
    with pytest.raises(holdfast.Error, match=rf"2\.99\.0 .* not know \({function}\)\. Upgrade"):
        backend_for(root)
    assert list(cache.glob("*.so")) == []


def test_an_old_release_is_refused(tmp_path):
    with pytest.raises(holdfast.Error, match=r"2\.9\.1\+cu128 is too old.* 2\.11 or later"):
        backend_for(empty_torch(tmp_path, "2.9.1+cu128"))


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    with pytest.raises(holdfast.Error, match=r"needs a C\+\+20 compiler.* CXX .*absent"):
        backend_for(empty_torch(tmp_path, "2.11.0"))


def test_a_failed_compilation_shows_what_the_compiler_said(cache, tmp_path):
    with pytest.raises(holdfast.Error, match=r"(?s)not compile for PyTorch 2\.11\.0.*c10/"):
        backend_for(empty_torch(tmp_path, "2.11.0"))
    assert list(cache.glob("*.so")) == []


def test_an_unwritable_cache_is_named(cache, tmp_path):
    # Permissions would not stop root, but a file in the folder's place does.
    cache.parent.write_text("")
    with pytest.raises(holdfast.Error, match=rf"{re.escape(str(cache))} .* XDG_CACHE_HOME"):
        backend_for(empty_torch(tmp_path, "2.11.0"))
