"""The native record parsers under AddressSanitizer. FUZZ_SEED and FUZZ_ROUNDS make a longer or another run."""

import os
import subprocess
import tarfile

from helpers import ROOT
from test_tar import archive


def test_mutated_records_never_overrun_or_depend_on_buffer_edges(tmp_path):
    driver, seeds = tmp_path / "fuzz", []
    flags = ["-std=c++17", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", f"-I{ROOT / 'csrc'}"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, ROOT / "tests/fuzz_records.cpp", "-o", driver], check=True)
    members = ["./a.x", "a.y", ("d", b"", tarfile.DIRTYPE), "._b.x", "d" * 110 + "/b.x", ("c.x", b"", tarfile.LNKTYPE)]
    for form in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        data = archive(*members, form=form, pax_headers={"comment": "x"}).rstrip(b"\0")
        seeds.append(tmp_path / f"{form}.tar")
        seeds[-1].write_bytes(data + bytes(-len(data) % 512 + 1024) + archive("e.x")[:2048])
    for pattern in ("example_*.tfrecord", "wire_*", "sequence_*"):
        seeds += sorted((ROOT / "tests/conformance/tfrecord").glob(pattern))
    settings = os.environ.get("FUZZ_SEED", "0"), os.environ.get("FUZZ_ROUNDS", "400")
    run = subprocess.run([driver, *settings, *seeds], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    parsed, refused, samples = map(int, run.stdout.split())
    assert min(parsed, refused, samples) > 1000
