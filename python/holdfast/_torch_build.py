"""Compiles the PyTorch backend for the PyTorch at hand, once, and keeps the result.

The layout of PyTorch's allocator classes changes with nearly every release, so no one binary could
serve them all. Nothing here imports PyTorch.
"""

import fcntl
import hashlib
import importlib.util
import os
import re
import shlex
import subprocess
from collections import Counter
from pathlib import Path

from holdfast._errors import Error

OLDEST = (2, 11)
_SOURCES = Path(__file__).with_name("backend")
# Each of the backend's base classes, with the classes of PyTorch's that it must cover.
_INTERFACES = {
    "native_front": ("Allocator", "DeviceAllocator", "CUDAAllocator"),
    "host_backend": ("Allocator", "HostAllocator"),
}


def release_of(torch_root: Path) -> str:
    found = re.search(r"__version__ = '(.+)'", (torch_root / "version.py").read_text())
    if found is None:
        raise Error(f"holdfast: {torch_root / 'version.py'} names no version")
    return found[1]


def _cuda_includes(torch_root: Path) -> list[Path]:
    """The runtime's headers that came with PyTorch, and then whatever has those that they need."""
    packages = torch_root.parent
    folders = [packages / "nvidia/cu13/include", packages / "nvidia/cuda_runtime/include"]
    folders.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "include")
    if (triton := importlib.util.find_spec("triton")) and triton.origin:
        folders.append(Path(triton.origin).with_name("backends") / "nvidia/include")
    return [folder for folder in folders if folder.is_dir()]


def compile_flags(torch_root: Path) -> list[str]:
    includes = [torch_root / "include", *_cuda_includes(torch_root)]
    return ["-std=c++20", f"-I{_SOURCES}", *(f"-isystem{folder}" for folder in includes)]


def _class_body(text: str, name: str) -> str:
    head = re.search(
        rf"\b(?:class|struct)\b[^;{{}}:]*\b{name}\b(?: final)?\s*(?::[^;{{]*)?{{", text
    )
    if head is None:
        raise Error(f"holdfast: this PyTorch has no class {name}")
    depth = 0
    for brace in re.compile("[{}]").finditer(text, head.end() - 1):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            break
    return text[head.end() : brace.start()]


def uncovered_functions(preprocessed: str) -> list[str]:
    """PyTorch's virtual functions that the backend does not override.

    A new one with a default compiles, and is then silently wrong for a replaced allocator.
    """
    missing: list[str] = []
    for ours, theirs in _INTERFACES.items():
        declared = Counter(
            name
            for each in theirs
            for name in re.findall(
                r"\bvirtual\b[^;{(~]*?(\w+)\s*\(", _class_body(preprocessed, each)
            )
        )
        overriding = r"(\w+)\s*\((?:[^()]|\([^()]*\))*\)\s*(?:const\s*)?override"
        missing += declared - Counter(re.findall(overriding, _class_body(preprocessed, ours)))
    return sorted(missing)


def _run(compiler: list[str], arguments: list[str], release: str) -> str:
    # As one file, the hot path is inlined, and PyTorch's headers are read once.
    unit = "".join(f'#include "{each}"\n' for each in sorted(_SOURCES.glob("torch/*.cpp")))
    try:
        done = subprocess.run(
            [*compiler, "-xc++", "-", "-xnone", *arguments],
            input=unit,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
    except OSError as failure:
        raise Error(
            "holdfast: the PyTorch backend is compiled at its first use, and needs a C++20 "
            f"compiler. Install g++, or name a compiler in CXX ({failure})"
        ) from failure
    if done.returncode != 0:
        raise Error(
            f"holdfast: the backend does not compile for PyTorch {release}. If that is newer than "
            f"this holdfast, upgrade holdfast. The compiler said:\n{done.stderr[:2000]}"
        )
    return done.stdout


def _compile(torch_root: Path, release: str, output: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    flags = compile_flags(torch_root)
    if missing := uncovered_functions(_run(compiler, [*flags, "-E", "-P"], release)):
        raise Error(
            f"holdfast: the allocator interface of PyTorch {release} has functions that this "
            f"holdfast does not know ({', '.join(missing)}). Upgrade holdfast, or use "
            "holdfast.torch.mem_pool()"
        )
    options = ["-O2", "-DNDEBUG", "-fPIC", "-shared", "-fvisibility=hidden", "-Wl,-z,nodelete"]
    # The process has loaded all of these by the time that it loads the backend.
    options += [f"-L{torch_root / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu"]
    options += [f"-L{_SOURCES.parent}", "-l:libholdfast.so.0"]
    unfinished = output.with_suffix(f".{os.getpid()}")
    _run(compiler, [*flags, *options, "-o", str(unfinished)], release)
    unfinished.replace(output)


def backend_for(torch_root: Path) -> Path:
    """The compiled backend. Processes that ask at the same time share one compilation."""
    release = release_of(torch_root)
    if tuple(int(part) for part in re.findall(r"\d+", release)[:2]) < OLDEST:
        raise Error(
            f"holdfast: PyTorch {release} is too old; the backend needs 2.{OLDEST[1]} or later"
        )
    identity = hashlib.sha256((torch_root / "version.py").read_bytes())
    identity.update(f"{os.uname().machine} {os.confstr('CS_GNU_LIBC_VERSION')}".encode())
    for source in sorted(_SOURCES.rglob("*.*")):
        identity.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "holdfast"
    output = cache / f"torch-{release}-{identity.hexdigest()[:16]}.so"
    if output.exists():
        return output
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with output.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not output.exists():
                _compile(torch_root, release, output)
    except OSError as failure:
        raise Error(
            f"holdfast: cannot keep the PyTorch backend in {cache} ({failure}). Name a folder "
            "that can be written in XDG_CACHE_HOME"
        ) from failure
    return output
