"""On its embedded defaults the product asks nothing of another host.

In a network that has only loopback, the kernel counts every connection or datagram that it finds no route
for, from whatever process or library, and every datagram to a closed port, such as a local name server's.
"""

import os
import pydoc_data.topics
import subprocess
import sys

import pytest

from tests.cluster.manifests import ROOT

COUNTERS = ["IpOutNoRoutes", "Ip6OutNoRoutes", "UdpNoPorts", "Udp6NoPorts"]
SPEC = """\
data: public
models: [1x8, 1x16]
variant: rotary
noise_batch_ratios: [0, 2^-9, 2^-6]
learning_rates: 2^-6
batch_size: 16
steps: 240
log_every: 20
"""
TOUR = """\
dp() { "$PYTHON" -m dp_sweeps "$@"; }
dp prepare public.txt --public --seq-len 12 --vocab-size 200 --out public
dp prepare secret.txt --sensitive --one-record-each --seq-len 12 --tokenizer public \
  --out secret --json >secret.json
dp sweep grid.yaml
dp fit grid --out law.json --register law
people=$("$PYTHON" -c 'import json; print(json.load(open("secret.json"))["individuals"])')
dp plan models:/law@current --epsilon 8 --delta 1e-5 --individuals "$people" --flops 1e9 --out plan.json
dp train plan.json --data secret --out model --workers "$WORKERS"
dp account --statement model/privacy-statement.json
dp evaluate model --data public --max-examples 8
"""


def attempts(script, folder):
    """What the kernel counted while `script` ran. Its environment has no switch that any library knows."""
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "LANG": "C.UTF-8"}
    environment |= {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT), "WORKERS": str(min(2, os.cpu_count()))}
    count = f"nstat --ignore --noupdate --zeros {' '.join(COUNTERS)}"
    whole = f"set -e\nip link set lo up\n(\n{script}\n) >&2\n{count}"
    command = ["unshare", "--net", "bash", "-c", whole]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    counts = {row[0]: int(row[1]) for row in map(str.split, done.stdout.splitlines()[1:])}
    assert "IpOutNoRoutes" in counts
    return {name: count for name, count in counts.items() if count}


def test_from_text_to_a_private_model_nothing_is_asked_of_another_host(tmp_path):
    lines = [line for line in "\n".join(pydoc_data.topics.topics.values()).splitlines() if len(line) > 40]
    (tmp_path / "public.txt").write_text("\n".join(lines[:2000]))
    (tmp_path / "secret.txt").write_text(
        "\n".join(line for line in lines[2000:3000] if line not in lines[:2000])
    )
    (tmp_path / "grid.yaml").write_text(SPEC)
    assert attempts(TOUR, tmp_path) == {}
    assert (tmp_path / "model/model.safetensors").is_file()


@pytest.mark.parametrize("call", ["create_connection(('192.0.2.1', 80))", "gethostbyname('host.invalid')"])
def test_an_attempt_that_fails_unnoticed_is_counted(call, tmp_path):
    """The address and the name are reserved for examples, and the network has no way out."""
    assert attempts(f'"$PYTHON" -c "import socket; socket.{call}" || true', tmp_path)
