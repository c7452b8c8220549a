"""Runs groups of PyTorch scenarios, a process for each group, because importing PyTorch is slow.

A scenario is a test module's function that takes no argument, and returns nothing or a value that
JSON can hold. One that fails, crashes or hangs is reported by name, and the others still run.
To run some by hand, with `native`, `expandable` or `holdfast` as the allocator:

    python python/tests/scenarios.py holdfast test_torch_rules blocks_are_aligned
"""

import ast
import faulthandler
import gc
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import holdfast

SECONDS_FOR_A_SCENARIO = 90
REPORT = "scenario report: "
# PyTorch's graph trees fail to delete their weak references at exit, on any allocator.
COMPLAINT = re.compile(r"holdfast:|Exception ignored(?!.*StorageWeakRef)")


def run(*scenarios, allocator="holdfast", resource=None, **environment):
    """Returns each scenario's result by name. `resource` holds the default resource's options."""
    __tracebackhide__ = True
    results, failures = _attempt(scenarios, allocator, resource, environment)
    _fail_on(failures)
    return results


def run_together(*scenarios, processes):
    """Runs the scenarios in several processes at once, each given as (allocator, environment)."""
    __tracebackhide__ = True
    with ThreadPoolExecutor(len(processes)) as threads:
        attempts = list(threads.map(lambda p: _attempt(scenarios, p[0], None, p[1]), processes))
    _fail_on([failure for _, failures in attempts for failure in failures])
    return [results for results, _ in attempts]


def compare(*scenarios, beside="native", **environment):
    """Requires each scenario to return on holdfast what it returns on another allocator."""
    __tracebackhide__ = True
    require_same(
        *run_together(*scenarios, processes=[(beside, environment), ("holdfast", environment)])
    )


def require_same(expected, actual):
    """Fails with the first difference in the result of each scenario."""
    __tracebackhide__ = True
    firsts = [next(_differences(expected[name], actual[name], name), None) for name in expected]
    _fail_on([f"{name} returned nothing" for name in expected if not expected[name]])
    _fail_on(list(filter(None, firsts)))


def _differences(expected, actual, where):
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        for key in expected:
            yield from _differences(expected[key], actual[key], f"{where}[{key!r}]")
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            yield from _differences(*pair, f"{where}[{index}]")
    elif expected != actual:
        yield f"{where} is {actual!r:.300} on holdfast, and should be {expected!r:.300}"


def _fail_on(failures):
    __tracebackhide__ = True
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)


def _attempt(scenarios, allocator, resource, environment):
    """Starts a new process for the remaining scenarios whenever one ends its process."""
    (module,) = {scenario.__module__ for scenario in scenarios}
    remaining = [scenario.__name__ for scenario in scenarios]
    results, failures = {}, []
    while remaining:
        status, output, errors = _launch([allocator, module, *remaining], resource, environment)
        reports = [json.loads(r.partition(REPORT)[2]) for r in output.splitlines() if REPORT in r]
        if not reports:
            failures.append(f"the process on {allocator} did not start:\n{errors}")
            break
        for report in reports[1:]:
            name = remaining.pop(0)
            print(f"{name} on {allocator}: {report['seconds']:.1f} s")
            results[name] = report["result"]
            if report["error"]:
                failures.append(f"{name} failed on {allocator}:\n{report['error']}")
        if remaining:
            failures.append(f"{remaining.pop(0)} ended with {status} on {allocator}:\n{errors}")
        elif status != 0:
            failures.append(f"the process on {allocator} ended with {status}:\n{errors}")
        elif COMPLAINT.search(errors):
            failures.append(f"the process on {allocator} complained:\n{errors}")
    return results, failures


def _launch(arguments, resource, environment):
    inherited = {k: v for k, v in os.environ.items() if not k.endswith("_ALLOC_CONF")}
    # Output goes to files, because a scenario's orphans would keep a pipe open.
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile("w+", errors="replace") as output,
        tempfile.TemporaryFile("w+", errors="replace") as errors,
    ):
        settings = {
            "OMP_NUM_THREADS": "1",
            "SCENARIO_RESOURCE": repr(resource),
            "TORCHINDUCTOR_CACHE_DIR": folder,
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }
        status = subprocess.call(
            [sys.executable, __file__, *arguments],
            env={**inherited, **settings, **environment},
            stdout=output,
            stderr=errors,
        )
        output.seek(0)
        errors.seek(0)
        return status, output.read(), errors.read()


def _report(**fields):
    print(REPORT + json.dumps(fields), flush=True)


def _import_with_explained_asserts(module):
    """Lets pytest import the module, so that a failed assert shows its values."""
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    file = Path(__file__).with_name(f"{module}.py")
    options = ["--collect-only", "--noconftest", "--disable-warnings", "-qq", "-pno:cacheprovider"]
    pytest.main([str(file), "-c", os.devnull, f"--rootdir={file.parent}", *options])
    return importlib.import_module(module)


def _main(allocator, module, *names):
    faulthandler.dump_traceback_later(SECONDS_FOR_A_SCENARIO, exit=True)
    if allocator not in ("native", "expandable", "holdfast"):
        sys.exit(__doc__)
    if allocator == "expandable":
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    scenarios = _import_with_explained_asserts(module)
    faulthandler.enable()

    import torch
    from tensors import load_kernels

    if options := ast.literal_eval(os.environ.get("SCENARIO_RESOURCE", "None")):
        holdfast.set_default(holdfast.Resource(**options))
    if allocator == "holdfast":
        holdfast.torch.install()
        assert torch.cuda.get_allocator_backend() == "holdfast"
    load_kernels()
    torch.cuda.empty_cache()
    gc.freeze()  # Later collections need not visit all of PyTorch.
    _report()

    for name in names:
        faulthandler.dump_traceback_later(SECONDS_FOR_A_SCENARIO, exit=True)
        start, result, error = time.perf_counter(), None, None
        torch.manual_seed(0)
        try:
            result = getattr(scenarios, name)()
        except (Exception, pytest.fail.Exception):
            error = traceback.format_exc()
        # If the device is no longer usable, the process ends here and this scenario is blamed.
        try:
            gc.collect()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        except Exception as failure:
            sys.exit(error or repr(failure))
        _report(result=result, error=error, seconds=time.perf_counter() - start)
    gc.unfreeze()


if __name__ == "__main__":
    _main(*sys.argv[1:])
